"""The transcriber's own logic, with a scripted model: each second of the audio is a tone that stands for one word."""

import numpy as np
import pytest

from olivepress import OlivepressError, UsageError
from olivepress.families.whisper.model import WhisperTokens
from olivepress.tasks.speech import audio
from olivepress.tasks.speech.transcriber import Transcriber
from sounds import write_audio

NAMES = ["endoftext", "startoftranscript", "en", "de", "translate", "transcribe", "nospeech", "notimestamps"]
SPECIAL = {f"<|{name}|>": 200 + at for at, name in enumerate(NAMES)}
END, TIME, SIZE = 200, 208, 208 + 1501


def speak(path, words):
    beat = np.arange(audio.RATE) / audio.RATE
    gate = (beat > 0.2) & (beat < 0.8)
    return write_audio(path, np.concatenate([0.3 * gate * np.sin(2 * np.pi * 20 * (w + 10) * beat) for w in words]))


class Scripted:
    batch_size = 3

    def __init__(self, script=lambda words, timed: timed, multilingual=True):
        self.script, self.tokens = script, WhisperTokens(SPECIAL, SIZE, {"is_multilingual": multilingual}, 448)

    def text(self, tokens):
        return "".join(f" {token}" for token in tokens)

    def _plan(self, clip):
        edges = np.flatnonzero(np.diff(np.convolve(np.abs(clip), np.ones(200), "same") > 1, prepend=0, append=0))
        words, timed = [], []
        for start, end in edges.reshape(-1, 2):
            words.append(round(np.abs(np.fft.rfft(clip[start:end], audio.RATE)).argmax() / 20) - 10)
            timed += [TIME + start // 320, words[-1], TIME + end // 320 + 1]
        return words, timed

    def steps(self, clips):
        plans, fed = list(map(self._plan, clips)), [[] for _ in clips]
        while True:
            logits = np.full((len(clips), SIZE), -30, np.float32)
            for row, (words, timed), own in zip(logits, plans, fed, strict=True):
                is_timed = SPECIAL["<|notimestamps|>"] not in own
                script, done = self.script(words, timed if is_timed else words), len(own) - 3 + is_timed
                row[SPECIAL["<|de|>"] if not own else script[done] if 0 <= done < len(script) else END] = 0
            for own, token in zip(fed, (yield logits), strict=True):
                own.append(token)


def heard(model, *paths, **options):
    found = Transcriber(model, **options).transcribe(paths, [None] * len(paths))
    return [list(map(int, transcript.text.split())) for transcript in found]


def test_files_of_any_length_come_back_whole_and_in_order(tmp_path):
    texts = [list(range(count)) for count in (95, 1, 31, 30, 7, 190, 2)]
    assert heard(Scripted(), *(speak(tmp_path / f"{at}.wav", text) for at, text in enumerate(texts))) == texts


def test_times_count_from_the_start_of_the_file(tmp_path):
    (found,) = Transcriber(Scripted()).transcribe([speak(tmp_path / "a.wav", range(70))], [None])
    assert (found.language, found.seconds) == ("de", 70)
    assert [segment.start for segment in found.segments] == pytest.approx(np.arange(70) + 0.2, abs=0.05)


@pytest.mark.parametrize("kept", [30, 31, 32], ids=["claims to be done", "opens a phrase", "stops in a phrase"])
def test_what_the_model_leaves_out_of_a_window_is_heard_again(kept, tmp_path):
    path = speak(tmp_path / "a.wav", range(47))
    assert heard(Scripted(lambda words, script: script[:kept]), path) == [list(range(47))]


def test_a_loop_loses_no_words(tmp_path):
    model = Scripted(lambda words, script: script if len(words) < 9 else script[:3] + script[3:5] * 300)
    assert heard(model, speak(tmp_path / "a.wav", range(25))) == [list(range(25))]


def test_a_model_that_always_loops_gives_little(tmp_path):
    (words,) = heard(Scripted(lambda *_: [5, 6] * 300), speak(tmp_path / "a.wav", range(20)))
    assert 0 < len(words) <= 20


def test_words_that_are_really_repeated_stay(tmp_path):
    assert heard(Scripted(), speak(tmp_path / "a.wav", [1, 2, 3] * 10)) == [[1, 2, 3] * 10]


def test_bad_requests_are_refused_before_any_work(tmp_path):
    good, english = speak(tmp_path / "a.wav", [1]), Scripted(None, multilingual=False)
    for model, paths, language, translate, problem in [
        (Scripted(None), [good, tmp_path / "gone.wav"], None, False, "gone.wav"),
        (Scripted(None), [good], "Klingon", False, "de, en"),
        (english, [good], "de-DE", False, "only English"),
        (english, [good], None, True, "cannot translate"),
    ]:
        with pytest.raises(UsageError, match=problem):
            next(Transcriber(model, translate).transcribe(paths, [language] * len(paths)))


def test_a_damaged_file_fails_after_the_files_before_it(tmp_path):
    whole = speak(tmp_path / "b.flac", range(60)).read_bytes()
    (tmp_path / "b.flac").write_bytes(whole[: len(whole) * 2 // 3])
    found = Transcriber(Scripted()).transcribe([speak(tmp_path / "a.wav", [4]), tmp_path / "b.flac"], [None] * 2)
    assert next(found).text == "4"
    with pytest.raises(OlivepressError, match=r"b\.flac"):
        next(found)
