import pytest

from mmstitch import Chat, ImagePart, Message, ToolReference
from mmstitch.errors import InvalidRequestError, SetupError
from mmstitch_tokenizer.escaping import Escaper, TextSegment
from mmstitch_tokenizer.template import ChatTemplate, TemplateSource

STRINGS_ONLY = "{% for m in messages %}[{{ m.role }}]{{ m.content }}{% endfor %}"
PARTS_ONLY = (
    "{% for m in messages %}[{{ m.role }}]{% for p in m.content %}"
    "{% if p.type == 'image' %}<i>{% elif p.type == 'text' %}{{ p.text | trim }}{% endif %}"
    "{% endfor %}{% endfor %}"
)


def render(source, *messages, **chat):
    source = TemplateSource(source, "chat_template.jinja")
    template = ChatTemplate(source, {}, Escaper(["<end>"], "<i>"), lambda index: "<i>", "\n")
    return template.render(template.adapt(Chat(messages, **chat)))


def test_parts_become_a_string_for_a_template_that_would_print_the_list():
    message = Message("user", [ImagePart(0), "a", "b"])
    assert render(STRINGS_ONLY, message) == [TextSegment("[user]<i>\na\nb")]


def test_a_string_becomes_parts_for_a_template_that_would_drop_it():
    assert render(PARTS_ONLY, Message("user", "a")) == [TextSegment("[user]a")]


def test_a_reference_to_a_tool_is_a_part_where_a_template_takes_parts_and_else_its_name():
    found = Message("tool", [ToolReference("read"), ToolReference("write")])
    expanding = PARTS_ONLY.replace(
        "{% endif %}", "{% elif p.type == 'tool_reference' %}({{ p.name }}){% endif %}"
    )
    assert render(expanding, found) == [TextSegment("[tool](read)(write)")]
    assert render(PARTS_ONLY, found) == [TextSegment("[tool]")]
    assert render(STRINGS_ONLY, found) == [TextSegment("[tool]read\nwrite")]


def test_developer_is_system_to_a_template_that_does_not_know_it():
    assert render(STRINGS_ONLY, Message("developer", "a")) == [TextSegment("[system]a")]


@pytest.mark.parametrize("key", ["reasoning", "reasoning_content"])
def test_earlier_thinking_reaches_a_template_under_either_name(key):
    source = "{% for m in messages %}[{{ m." + key + " }}]{{ m.content }}{% endfor %}"
    turns = Message("user", "a"), Message("assistant", "b", reasoning="Hm.")
    assert render(source, *turns) == [TextSegment("[]a[Hm.]b")]


def test_a_role_that_the_template_would_drop_is_refused():
    source = "{% for m in messages if m.role == 'user' %}{{ m.content }}{% endfor %}"
    with pytest.raises(InvalidRequestError, match="no place for system messages"):
        render(source, Message("system", "a"), Message("user", "b"))


def test_a_token_that_trimming_would_join_stays_text():
    segments = render(PARTS_ONLY, Message("user", ["<e ", " nd>"]))
    assert segments == [TextSegment("[user]"), TextSegment("<end>", is_escaped=True)]


@pytest.mark.parametrize("printed", ["tools | tojson(ensure_ascii=True)", "tools | string"])
def test_typed_tokens_stay_text_however_the_template_prints_them(printed):
    source = STRINGS_ONLY + "{{ " + printed + " }}"
    segments = render(source, Message("user", "a"), tools=[{"name": "<end>"}])
    assert [s.is_escaped for s in segments if "<end>" in s.text] == [True]


def test_a_templates_own_complaint_reaches_the_caller_without_our_marks():
    source = STRINGS_ONLY + "{{ raise_exception('bad ' + word) if word }}"
    with pytest.raises(InvalidRequestError, match=r"refused the chat: bad <end>$"):
        render(source, Message("user", "a"), template_arguments={"word": "<end>"})


def test_a_template_with_a_syntax_error_stops_the_start():
    with pytest.raises(SetupError, match="does not render"):
        render("{% for %}", Message("user", "a"))


def test_a_later_developer_turn_joins_the_first_unless_the_template_knows_the_role():
    messages = [
        Message("system", "a"),
        Message("user", "b"),
        Message("developer", [ImagePart(0), "c"]),
    ]
    assert render(STRINGS_ONLY, *messages) == [TextSegment("[system]<i>\na\n\nc[user]b")]
    knows_it = STRINGS_ONLY + "{# 'developer' #}"
    assert render(knows_it, *messages) == [TextSegment("[system]a[user]b[developer]<i>\nc")]
