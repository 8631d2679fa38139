"""Ollama TEMPLATEs, with the prompts that a real Ollama makes of them."""

from llama_wizard.generation import Message, Tool, ToolCall

CHAT = [Message("system", "Be brief."), Message("user", "Hi"), Message("assistant", "Yes"), Message("user", "Go on")]
TOOL = Tool("add", "Adds.", {"type": "object", "required": ["b"], "properties": {"b": {"type": "integer"}}})
CALLING = [
    Message("user", "Sum"),
    Message("assistant", "", (ToolCall("1", "add", '{"b": 2}'),)),
    Message("tool", "2", tool_call_id="1"),
]

# A template, a chat, its tools, and the prompt.
CASES = {
    "by turn": (
        "{{ if .System }}S: {{ .System }}\n{{ end }}Q: {{ .Prompt }}\nA: {{ .Response }}</s>\n",
        CHAT,
        [],
        "S: Be brief.\nQ: Hi\nA: Yes</s>\nQ: Go on\nA: ",
    ),
    "no response": ("[{{ .System }}|{{ .Prompt }}]", CHAT, [], "[Be brief.|Hi]Yes[|Go on]"),
    "trimming and literals": (
        '{{/* a }} note */}}{% raw %}\\n"é" {{- range .Messages -}}\n '
        '{{ "}}\\t" }}{{ `\\n` }}{{ .Content }} {{- end }} ',
        [Message("user", "a"), Message("user", "b")],
        [],
        '{% raw %}\\n"é"}}\t\\na\n\nb ',
    ),
    "variables": (
        '{{ $seen := "" }}{{ $last := -1 }}{{ range $i, $m := .Messages }}{{ if eq $m.Role "system" }}{{ continue }}'
        '{{ else if eq .Role "user" "tool" }}{{ $last = $i }}{{ $seen = printf "%s%v;" $seen .Content }}'
        "{{ else }}{{ $seen := .Content }}<{{ $seen }}>{{ end }}{{ if eq (len (slice $.Messages $i)) 1 }}!{{ end }}"
        "{{ end }}{{ $seen }}{{ $last }} {{ with .System }}{{ . }}{{ else }}none{{ end }}"
        " {{ (index .Messages 1).Role | len }} {{ and .System (not .Tools) (gt 2 1) }}",
        CHAT,
        [],
        "<Yes>!Hi;Go on;3 Be brief. 4 true",
    ),
    "tools": (
        "{{ range .Tools }}{{ json .Function.Name }}({{ range $name, $p := .Function.Parameters.Properties }}"
        "{{ $name }}: {{ $p | toTypeScriptType }} {{ index $p.Type 0 }} {{ len $p.Type }}{{ end }}){{ end }}"
        "{{ range .Messages }}\n{{ .Role }}: {{ .Content }}{{ range .ToolCalls }}"
        '<tool_call>\n{"name": "{{ .Function.Name }}", "arguments": {{ .Function.Arguments }}}\n</tool_call>'
        "{{ end }}{{ end }}",
        CALLING,
        [TOOL],
        '"add"(b: number integer 1)\nuser: Sum\n'
        'assistant: <tool_call>\n{"name": "add", "arguments": {"b":2}}\n</tool_call>\ntool: 2',
    ),
}
