"""The Jinja chat template of a trained model, with which a server writes chats as the run did."""

import json
from collections.abc import Mapping

from tigon.data.templates.named_templates import BETWEEN_RESULTS, EFFORTS, find_layout, with_defaults
from tigon.data.templates.options import TemplateOptions
from tigon.data.templates.own_template import template_variables
from tigon.data.templates.thoughts import THOUGHT_END, THOUGHT_START

_DEFAULT_SYSTEM = """\
{%- if messages[0].role != 'system' or not messages[0].content %}
    {%- set others = messages[1:] if messages[0].role == 'system' else messages %}
    {%- set messages = [{'role': 'system', 'content': SYSTEM}] + others | list %}
{%- endif %}
"""

_WITHOUT_THOUGHTS = r"""{%- if not enable_thinking %}
    {%- set thoughtless = namespace(messages=[]) %}
    {%- for message in messages %}
        {%- if message.role == 'assistant' %}
            {%- set text = message.content or '' %}
            {%- if text is string and text.lstrip().startswith('<think>') and '</think>' in text %}
                {%- set text = text.split('</think>', 1)[1].lstrip('\n') %}
            {%- endif %}
            {%- set message = dict(message, content=text, reasoning_content='') %}
        {%- endif %}
        {%- set thoughtless.messages = thoughtless.messages + [message] %}
    {%- endfor %}
    {%- set messages = thoughtless.messages %}
{%- endif %}
"""

# It follows NamedTemplate. The variables that it reads are set before it, and so are the tools' macros.
_NAMED = r"""{%- macro text_of(content) %}
    {%- if content is string %}
        {{- content }}
    {%- else %}
        {%- for part in content or [] %}
            {%- if part.type in ('image', 'image_url') or part.image or part.image_url %}
                {{- '<|vision_start|><|image_pad|><|vision_end|>' }}
            {%- elif part.type in ('video', 'video_url') or part.video or part.video_url %}
                {{- '<|vision_start|><|video_pad|><|vision_end|>' }}
            {%- else %}
                {{- part.text }}
            {%- endif %}
        {%- endfor %}
    {%- endif %}
{%- endmacro %}
{%- macro without_thoughts(text) %}
    {%- set before, opening, rest = text.partition(thought_start) %}
    {%- if thought_end in rest %}
        {{- before + without_thoughts(rest.partition(thought_end)[2]) }}
    {%- else %}
        {{- text }}
    {%- endif %}
{%- endmacro %}
{%- set has_system = messages[0].role == 'system' %}
{%- set system = (text_of(messages[0].content) if has_system else '') or default_system %}
{{- bos_token if starts_with_bos and bos_token else '' }}
{%- set offered = namespace(tools=[]) %}
{%- for tool in tools or [] %}
    {%- set wrapped = tool if tool.type == 'function' else {'type': 'function', 'function': tool} %}
    {%- set offered.tools = offered.tools + [wrapped] %}
{%- endfor %}
{%- set described = describe_tools(offered.tools) if tools else '' %}
{%- if efforts %}
    {%- set effort = '' if enable_thinking is false else efforts[reasoning_effort] %}
    {%- set system = [effort, described.lstrip('\n'), system.strip()] | select | join('\n\n') %}
{%- else %}
    {%- set system = system + described %}
{%- endif %}
{{- header.replace('{}', 'system') + system + ending if system else '' }}
{%- for message in (messages[1:] if has_system else messages) %}
    {%- set text = text_of(message.content) %}
    {%- if message.role == 'assistant' %}
        {%- if thinks %}
            {%- if message.reasoning_content %}
                {%- if text.lstrip().startswith('<think>') and '</think>' in text %}
                    {%- set text = text.split('</think>', 1)[1].lstrip('\n') %}
                {%- endif %}
                {%- set text = thought_start + message.reasoning_content.strip('\n') + thought_end + text %}
            {%- endif %}
            {%- if not loop.last and (last_reply_only or (mask_history and not preserve_thinking)) %}
                {%- set text = text if preserve_thinking else without_thoughts(text).lstrip('\n') %}
            {%- else %}
                {%- set text = without_thoughts(text).lstrip('\n') if enable_thinking is false else text %}
                {%- if '<think>' not in text and '</think>' not in text %}
                    {%- set text = thought_start + thought_end + text %}
                {%- endif %}
            {%- endif %}
        {%- endif %}
        {{- header.replace('{}', 'assistant') + text }}
        {%- if message.tool_calls %}
            {%- set listed = namespace(calls=[]) %}
            {%- for call in message.tool_calls %}
                {%- set listed.calls = listed.calls + [call.function or call] %}
            {%- endfor %}
            {{- write_calls(listed.calls) + call_ending }}
        {%- else %}
            {{- ending }}
        {%- endif %}
    {%- elif message.role == 'tool' %}
        {%- if not loop.first and loop.previtem.role == 'tool' %}
            {{- between_results }}
        {%- else %}
            {{- header.replace('{}', result_role) + result.split('{}')[0] }}
        {%- endif %}
        {{- text }}
        {%- if loop.last or loop.nextitem.role != 'tool' %}
            {{- result.split('{}')[1] + ending }}
        {%- endif %}
    {%- else %}
        {{- header.replace('{}', message.role) + text + ending }}
    {%- endif %}
{%- endfor %}
{%- if add_generation_prompt %}
    {{- header.replace('{}', 'assistant') }}
    {{- thought_start + thought_end if thinks and not enable_thinking else '' }}
{%- endif %}
"""

_NO_TOOLS = """\
{%- macro describe_tools(tools) %}{{ raise_exception('This template has no tools.') }}{% endmacro %}
{%- macro write_calls(calls) %}{{ raise_exception('This template has no tools.') }}{% endmacro %}
"""


def saved_template(own: str | Mapping[str, str] | None, options: TemplateOptions) -> str | None:
    """The model's `own` template with the options as its defaults, or the named template that they choose.

    None if the model's own needs no change.
    """
    if options.name is not None:
        return _named(options)
    defaults = _defaults(template_variables(options))
    if options.default_system:
        defaults += _DEFAULT_SYSTEM.replace("SYSTEM", _literal(options.default_system))
    if options.enable_thinking is False:
        defaults += _WITHOUT_THOUGHTS
    if not own or not defaults:
        return None
    if not isinstance(own, str):  # transformers picks among a model's several templates by this rule.
        with_tools, without = own.get("tool_use", own["default"]), own["default"]
        own = "{% if tools %}" + with_tools + "{% else %}" + without + "{% endif %}"
    # The empty output keeps Jinja from trimming a newline at the start of the model's template.
    return defaults + "{{- '' }}" + own


def _named(options: TemplateOptions) -> str:
    layout, tool_format = find_layout(options)
    ending = layout.end_token + layout.after_end
    options = with_defaults(options, layout)
    constants = {
        "header": layout.header,
        "ending": ending,
        "call_ending": layout.end_token if options.tool_format else ending,
        "result_role": layout.result_role,
        "result": layout.result,
        "between_results": BETWEEN_RESULTS,
        "starts_with_bos": layout.starts_with_bos,
        "thinks": layout.thinks,
        "thought_start": THOUGHT_START,
        "thought_end": THOUGHT_END,
        "default_system": options.default_system,
        "efforts": EFFORTS if layout.reasoning_effort else None,
        "mask_history": options.mask_history,
        "last_reply_only": options.last_reply_only,
        **(tool_format.jinja_constants if tool_format else {}),
    }
    switches = {"enable_thinking": options.enable_thinking, "preserve_thinking": options.preserve_thinking}
    defaults = switches | ({"reasoning_effort": options.reasoning_effort} if options.reasoning_effort else {})
    assignments = "".join(f"{{%- set {name} = {_literal(value)} %}}\n" for name, value in constants.items())
    return _defaults(defaults) + assignments + (tool_format.jinja if tool_format else _NO_TOOLS) + _NAMED


def _defaults(variables: Mapping[str, object]) -> str:
    """Sets each variable unless the template's caller has."""
    return "".join(
        f"{{%- if {name} is not defined %}}{{% set {name} = {_literal(value)} %}}{{% endif %}}\n"
        for name, value in variables.items()
    )


def _literal(value: object) -> str:
    return "none" if value is None else json.dumps(value, ensure_ascii=False)
