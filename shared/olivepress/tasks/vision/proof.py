"""Prove a vision-language bundle against its source: as a text model, and then with images."""

from collections.abc import Sequence
from dataclasses import replace

from olivepress.basics.checks import Check, Verdict
from olivepress.basics.pictures import open_image
from olivepress.basics.progress import say, track
from olivepress.checks import reference
from olivepress.checks.proof import shown_replies
from olivepress.tasks.text.conversation import Conversation
from olivepress.tasks.text.model import TextModel
from olivepress.tasks.text.proof import TextProof
from olivepress.tasks.vision import fidelity, source
from olivepress.tasks.vision.samples import Question, accuracy

_ANSWER_TOKENS = 32
_FLOAT16_TOKENS = 2
_ACCURACY_MARGIN = 0.1


class VisionProof(TextProof):
    def record_source(self) -> None:
        images = [question.image for question in self.samples or ()]
        for path in images:
            open_image(path)
        self.record_text(None)
        say("Showing images to the source model")
        self.preparer = source.preparer_for(self.checkpoint)
        exact = reference.load_exact(self.checkpoint)
        self.seen = fidelity.record(exact, self.preparer)
        self.seen_small = fidelity.record(exact, self.preparer, (2, 2))
        del exact
        self.source_answers = self._ask_source(self.samples) if self.samples else []

    def _ask_source(self, questions: Sequence[Question]) -> list[str]:
        model = reference.load_model(self.checkpoint, "auto")
        answers = []
        for question in track(questions, "Asking the source model"):
            inputs = self.preparer.inputs([open_image(question.image)], question.prompt)
            reply = source.reply(model, inputs, _ANSWER_TOKENS, self.stops)
            answers.append(self.tokenizer.decode(reply, skip_special_tokens=True))
        return answers

    def check_float16(self, model: TextModel) -> list[Check]:
        with_images = fidelity.compare(model, self.seen_small, self.max_kl, _FLOAT16_TOKENS)[:2]
        renamed = [replace(check, name=f"float16 arithmetic, {check.name}") for check in with_images]
        return super().check_float16(model) + renamed

    def compare(self, model: TextModel) -> Verdict:
        verdict = super().compare(model)
        verdict.checks += fidelity.compare(model, self.seen, self.kl_limit)
        verdict.checks += fidelity.app_checks(model, self.seen[0], self.preparer.cell, self.preparer.longest_edge)
        if self.samples:
            self._score(verdict, model, self.samples)
        return verdict

    def _score(self, verdict: Verdict, model: TextModel, questions: Sequence[Question]) -> None:
        answers = []
        for question in track(questions, "Asking the bundle"):
            conversation = Conversation(model, None, _ANSWER_TOKENS, do_sample=False)
            answers.append("".join(conversation.stream(question.prompt, [question.image])))
        same = sum(ours.split() == theirs.split() for ours, theirs in zip(answers, self.source_answers, strict=True))
        share = accuracy(questions, answers)
        source_share = accuracy(questions, self.source_answers)
        verdict.figures |= {"accuracy": share, "source_accuracy": source_share}
        verdict.figures["same_reply"] = round(same / len(answers), 4)
        verdict.replies = shown_replies([question.prompt for question in questions], answers, self.source_answers)
        if share is not None and source_share is not None:
            count = sum(bool(question.answer) for question in questions)
            detail = f"{share:.1%} of {count} answers are right; the source has {source_share:.1%}"
            # With few questions, one answer alone is more than the margin.
            margin = max(_ACCURACY_MARGIN, 1.5 / count)
            verdict.checks.append(Check("accuracy", share >= source_share - margin, detail, model.provider))
