"""Idioms of published chat templates, in stock GenAI and in transformers."""

import functools
import json

import onnxruntime_genai as og
import pytest
import transformers

from olivepress.bundle.chat_template import for_genai
from olivepress.tasks.text.model import TextModel, TextReader
from olivepress.tasks.text.tokens import save_tokenizer, token_check
from tiny import CHAT_TEMPLATE

CHAT = [
    {"role": "system", "content": "Be brief. /no_think"},
    {"role": "assistant", "content": "<think>a</think>b</think>é"},
]
PARAMETERS = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
TOOLS = [{"type": "function", "function": {"name": "weather", "description": "Today's", "parameters": PARAMETERS}}]
MISREAD = [
    "{% for m in messages %}{{ 1 if '</think>' in m.content else 0 }}{% endfor %}",
    "{% for m in messages if '/no' ~ '_think' not in m['content']|trim %}{{ m.role }}{% endfor %}",
    "{% set mark = 'brief' %}{% if not (mark in messages[0].content and 'role' in messages[0]) %}no{% endif %}.",
    "{{ messages[0].content.replace('/no_think', '').replace('e', 'E').rstrip() + '|' }}",
    "{{ messages[0].content | replace('brief', 'long') | length }}",
    "{{ messages[0].content.lower() }}",
    "{{ messages[1].content.split('</think>', 1)[1] }}{{ messages[0].content.split('?', 1)[0] }}",
    "{% macro text(m) %}{{ m.content }}{% endmacro %}{{ 'y' if (text(messages[0]).endswith('k')) else 'n' }}",
    '{# A note #}\n\n{%- if true %}\n  {# Another #}\n  {% if true %}\n  "a" \\ {b}\n  {% endif %}\n{% endif %}\n',
    "{% if tools is none %}none{% else %}{{ tools[0] | tojson(ensure_ascii=False) }}{% endif %}",
]


@pytest.fixture(scope="module")
def renderers(exported):
    genai = og.Tokenizer(og.Model(str(exported())))
    source = transformers.AutoTokenizer.from_pretrained(exported())

    def in_genai(template, tools):
        given = {"tools": json.dumps(tools)} if tools else {}
        try:
            return genai.apply_chat_template(json.dumps(CHAT), template_str=template, **given)
        except RuntimeError as error:
            return error

    def in_python(template, tools):
        return source.apply_chat_template(CHAT, tools, chat_template=template, tokenize=False)

    return [
        lambda template, render=render: [render(template, None), render(template, TOOLS)]
        for render in (in_genai, in_python)
    ]


@pytest.mark.parametrize("template", MISREAD)
def test_genai_renders_only_the_rewritten_template_rightly(template, renderers):
    in_genai, in_python = renderers
    assert in_genai(for_genai(template)) == in_python(for_genai(template)) == in_python(template) != in_genai(template)


def test_text_that_looks_like_code_stays_text(renderers):
    template = "'a' in b, x.replace(1, 2) {{ \"'a' in b\" }} {% raw %}{{ 'a' in b }}{% endraw %}\n{{ 'a' in ['ab'] }}"
    in_genai, in_python = renderers
    assert in_genai(for_genai(template)) == in_python(template)


@pytest.mark.parametrize("left_out", ["m.role == 'system'", "m.content.startswith('<think>')"])
def test_a_turn_that_is_rendered_otherwise_fails_the_check(left_out, exported):
    source = transformers.AutoTokenizer.from_pretrained(exported())
    model = TextModel(exported(), og.Model(str(exported())))
    assert token_check(model, source).passed
    source.chat_template = CHAT_TEMPLATE.replace("in messages", f"in messages if not {left_out}")
    assert not token_check(model, source).passed


@pytest.mark.parametrize(("filters", "is_right"), [("tojson(indent=2)", True), ("tojson(sort_keys=True)", False)])
def test_tools_are_rendered_rightly_or_refused(filters, is_right, exported, tmp_path):
    source = transformers.AutoTokenizer.from_pretrained(exported())
    source.chat_template = (
        "{% if tools %}{{ tools[0] | FILTERS }}{% endif %}".replace("FILTERS", filters) + CHAT_TEMPLATE
    )
    save_tokenizer(source, tmp_path)
    reader = TextReader(tmp_path)
    assert token_check(reader, source).passed
    render = functools.partial(reader.tokenizer.apply_chat_template, json.dumps(CHAT), tools=json.dumps(TOOLS))
    if is_right:
        assert render() == source.apply_chat_template(CHAT, TOOLS, add_generation_prompt=True, tokenize=False)
    else:
        with pytest.raises(RuntimeError, match="cannot render tools"):
            render()
