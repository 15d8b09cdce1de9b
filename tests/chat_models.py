"""Tiny random chat models, saved as transformers saves them. Their templates imitate well-known kinds."""

import functools
import json
from pathlib import Path

from helpers import prose
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, pre_tokenizers, processors, trainers

from steadygpt.convert import to_gguf

INSTRUCT = "HuggingFaceTB/SmolLM2-135M-Instruct"

# A bos, trimmed turns, a system turn that is always there, and another end token after a call.
LLAMA = """{{- bos_token }}
{%- set has_system = messages[0].role == 'system' %}
{{- '<|start_header_id|>system<|end_header_id|>\\n\\nYear: ' + strftime_now('%Y')[:2] + '\\n\\n' }}
{%- for tool in tools or [] %}{{ tool | tojson(indent=2) }}{% endfor %}
{{- (messages[0].content | trim if has_system else '') + '<|eot_id|>' }}
{%- for turn in messages %}
    {%- if loop.first and has_system %}{% continue %}{% endif %}
    {%- if turn.role == 'system' %}{{ raise_exception('A system turn must come first') }}{% endif %}
    {{- '<|start_header_id|>' + turn.role + '<|end_header_id|>\\n\\n' }}
    {%- if 'tool_calls' in turn %}
        {{- turn.tool_calls[0].function | tojson + '<|eom_id|>' }}
    {%- else %}
        {{- turn.content | trim + '<|eot_id|>' }}
    {%- endif %}
{%- endfor %}
{%- if add_generation_prompt %}{{ '<|start_header_id|>assistant<|end_header_id|>\\n\\n' }}{% endif %}"""

# Only the turns after the last question have a thinking block, so a turn changes when the chat grows.
QWEN = """{%- set last = namespace(question=0) %}
{%- for turn in messages %}{% if turn.role == 'user' %}{% set last.question = loop.index %}{% endif %}{% endfor %}
{%- if tools %}{{ '<|im_start|>system\\nTools: ' + tools | tojson + '<|im_end|>\\n' }}{% endif %}
{%- for turn in messages %}
    {{- '<|im_start|>' + turn.role + '\\n' }}
    {%- if turn.role == 'assistant' %}{% generation %}
        {%- if loop.index > last.question and (loop.last or turn.reasoning_content) %}
            {{- '<think>\\n' + turn.reasoning_content | default('') + '\\n</think>\\n\\n' }}
        {%- endif %}
        {{- turn.content }}
        {%- for call in turn.tool_calls %}{{ '<call>' + call.function | tojson + '</call>' }}{% endfor %}
    {%- endgeneration %}{% else %}{{ turn.content }}{% endif %}
    {{- '<|im_end|>\\n' }}
{%- endfor %}
{%- if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"""

# With a SentencePiece vocabulary, which puts a space before the first word alone.
ZEPHYR = """{% for turn in messages %}{{ turn.role + ': ' + turn.content + eos_token + '\\n' }}{% endfor %}
{% if add_generation_prompt %}assistant:{% endif %}"""

LLAMA_TOKENS = "<|begin_of_text|> <|end_of_text|> <|start_header_id|> <|end_header_id|> <|eot_id|> <|eom_id|>"
KINDS = {  # the template, the special tokens, and the ends that generation_config.json lists
    "llama": (LLAMA, LLAMA_TOKENS, [1, 4, 5]),
    "qwen": (QWEN, "<|endoftext|> <|im_end|> <|im_start|>", [1, 0]),
    "zephyr": (ZEPHYR, "<s> </s>", [1]),
}


@functools.cache
def tokenizer_json(kind):
    engine, specials = Tokenizer(models.BPE()), KINDS[kind][1].split()
    if kind == "zephyr":
        engine.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
        engine.decoder, alphabet = decoders.Metaspace(prepend_scheme="first"), [*map(chr, range(32, 127)), "\n"]
    else:
        split = pre_tokenizers.Split(Regex(to_gguf.QWEN), "isolated")
        engine.pre_tokenizer = pre_tokenizers.Sequence([split, pre_tokenizers.ByteLevel(False, use_regex=False)])
        engine.decoder, alphabet = decoders.ByteLevel(), pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=330, special_tokens=specials, initial_alphabet=alphabet, show_progress=False
    )
    engine.train_from_iterator([prose(), "user assistant system\n\n\n " * 99], trainer)
    if kind == "qwen":
        engine.add_tokens([AddedToken(name, normalized=False) for name in ("<think>", "</think>")])
    else:
        engine.post_processor = processors.TemplateProcessing(f"{specials[0]} $A", special_tokens=[(specials[0], 0)])
    return engine.to_str()


def chat_folder(kind, template=None, folder="chat"):
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

    engine, (own, specials, ends) = Tokenizer.from_str(tokenizer_json(kind)), KINDS[kind]
    names = {"eos_token": specials.split()[4 if kind == "llama" else 1]}
    names["pad_token" if kind == "qwen" else "bos_token"] = specials.split()[0]
    PreTrainedTokenizerFast(tokenizer_object=engine, chat_template=template or own, **names).save_pretrained(folder)
    shape = {"num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 16}
    shape |= {"hidden_size": 32, "intermediate_size": 32, "max_position_embeddings": 512}
    model_type = "qwen3" if kind == "qwen" else "llama"
    config = AutoConfig.for_model(
        model_type, vocab_size=engine.get_vocab_size(), bos_token_id=0, eos_token_id=1, **shape
    )
    torch.manual_seed(0)
    AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    Path(folder, "generation_config.json").write_text(json.dumps({"eos_token_id": ends}))
    return str(folder)


def chat(*texts, system=None):
    """The user's turn, the assistant's, and so on."""
    turns = [{"role": ("user", "assistant")[i % 2], "content": text} for i, text in enumerate(texts)]
    return [{"role": "system", "content": system}, *turns] if system else turns
