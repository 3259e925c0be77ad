"""A tiny Llama that thinks, speaks and makes one given call, and answers once it has a result.

Its layer adds nothing, so each token alone decides the next.
"""

import itertools
import json
import string
import struct
from array import array

ANSWER = "All done."
WIDTH = 16
END, ASK, TELL = "<|end|>", "<|ask|>", "<|tell|>"

# It is as strict as the strictest published templates.
TEMPLATE = """
{%- if reasoning_effort is defined and reasoning_effort not in ['low', 'medium', 'xhigh'] %}
  {{- raise_exception('Unknown effort') }}
{%- endif %}
{%- set ns = namespace(header='<|ask|>', role='') %}
{%- for m in messages %}
  {%- if m.role == 'system' and not loop.first or m.role == ns.role == 'user' %}
    {{- raise_exception('Roles must alternate') }}
  {%- endif %}
  {%- set ns.role = m.role %}
  {%- set ns.header = '<|tell|>' if m.role == 'tool' else ns.header %}
  {{- ns.header if m.role == 'assistant' else m.role + ': ' }}
  {{- '<think>' + m.reasoning_content + '</think>' if m.reasoning_content }}
  {{- m.content }}
  {{- tools | tojson if loop.first and tools }}
  {%- for call in m.tool_calls %}
    {{- '<tool_call>\\n' + call.function | tojson + '\\n</tool_call>' }}
  {%- endfor %}
  {{- '<|end|>' }}
{%- endfor %}
{{- ns.header if add_generation_prompt }}"""


def write_model(folder, call):
    calling = ["<think>", "I need a tool.", "</think>", "Let me see.", "<tool_call>"]
    scripts = [[ASK, *calling, f"\n{json.dumps(call)}\n", "</tool_call>", END], [TELL, ANSWER, END]]
    pieces = list(dict.fromkeys(itertools.chain(*scripts)))
    first = write_tokenizer(folder, pieces)
    size = first + len(pieces)

    embedding, head = zeros(size * WIDTH), zeros(size * WIDTH)
    for script in scripts:
        for piece, following in itertools.pairwise(script):
            axis = pieces.index(piece)
            embedding[(first + axis) * WIDTH + axis] = 1
            head[(first + pieces.index(following)) * WIDTH + axis] = 20
    tensors = {"model.embed_tokens": embedding, "lm_head": head}
    for name in ["norm", "layers.0.input_layernorm", "layers.0.post_attention_layernorm"]:
        tensors[f"model.{name}"] = array("f", [1] * WIDTH)
    for name in [*(f"self_attn.{it}" for it in "qkvo"), "mlp.gate", "mlp.up", "mlp.down"]:
        tensors[f"model.layers.0.{name}_proj"] = zeros(WIDTH * WIDTH)
    write_tensors(folder / "model.safetensors", tensors)

    config = {
        "model_type": "llama",
        "hidden_size": WIDTH,
        "intermediate_size": WIDTH,
        "num_hidden_layers": 1,
        "num_attention_heads": 1,
        "max_position_embeddings": 65536,
        "rms_norm_eps": 1e-5,
        "tie_word_embeddings": False,
        "vocab_size": size,
        "eos_token_id": first + pieces.index(END),
    }
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "chat_template.jinja").write_text(TEMPLATE)


def zeros(count):
    return array("f", bytes(4 * count))


def write_tokenizer(folder, pieces):
    """It has bytes, pairs of letters, and then `pieces`. Returns the id of the first piece."""
    printable = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
    letters = [chr(code) for code in [*printable, *range(0x100, 0x200 - len(printable))]]
    pairs = list(itertools.product(string.ascii_lowercase + "Ġ", repeat=2))
    vocabulary = {text: at for at, text in enumerate(letters + [a + b for a, b in pairs])}
    flags = {"single_word": False, "lstrip": False, "rstrip": False, "normalized": False}
    added = [
        {"id": at, "content": piece, "special": piece in (END, ASK, TELL), **flags}
        for at, piece in enumerate(pieces, len(vocabulary))
    ]
    stage = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False}
    model = {"type": "BPE", "vocab": vocabulary, "merges": pairs}
    tokenizer = {"model": model, "added_tokens": added, "pre_tokenizer": stage, "decoder": stage}
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    return len(vocabulary)


def write_tensors(path, tensors):
    header, data = {}, b""
    for name, values in tensors.items():
        shape = [WIDTH] if len(values) == WIDTH else [len(values) // WIDTH, WIDTH]
        offsets = [len(data), len(data) + 4 * len(values)]
        header[f"{name}.weight"] = {"dtype": "F32", "shape": shape, "data_offsets": offsets}
        data += values.tobytes()
    text = json.dumps(header).encode()
    path.write_bytes(struct.pack("<Q", len(text)) + text + data)
