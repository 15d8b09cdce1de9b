"""Tiny random chat models, saved as transformers saves them. Their templates imitate well-known kinds."""

import functools
import json
from pathlib import Path

from helpers import prose
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors, trainers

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


def edit_json(path, **changes):
    """A change to None removes the key."""
    content = (json.loads(Path(path).read_bytes()) if Path(path).exists() else {}) | changes
    Path(path).write_text(json.dumps({k: v for k, v in content.items() if v is not None or k not in changes}))


@functools.cache
def sentencepiece_json():
    """In the manner of Llama 2's: with byte fallback, a normalizer that spells spaces, and every possible merge."""
    learnt = [name for name in json.loads(tokenizer_json("zephyr"))["model"]["vocab"] if "\n" not in name]
    names = list(dict.fromkeys(["<unk>", "<s>", "</s>", *(f"<0x{i:02X}>" for i in range(256)), *learnt]))
    pairs = [(name[:i], name[i:]) for name in names[259:] for i in range(1, len(name))]
    merges = [pair for pair in pairs if set(pair) <= set(names)]
    engine = Tokenizer(models.BPE({name: i for i, name in enumerate(names)}, merges, byte_fallback=True))
    engine.add_special_tokens(names[:3])
    engine.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    engine.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()])
    engine.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    return engine.to_str()


LLAMA3_ROPE = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
LLAMA3_ROPE |= {"original_max_position_embeddings": 32, "rope_theta": 100.0}  # so that all three bands occur
FAMILIES = {  # the model_type, its options, and the tokenizer's settings
    "llama3": ("llama", {"rope_parameters": LLAMA3_ROPE, "tie_word_embeddings": True}, {}),
    "qwen2": ("qwen2", {}, {"bos_token": None, "eos_token": "<|im_end|>", "pad_token": "<|endoftext|>"}),
    "mistral": ("mistral", {"sliding_window": None}, {"tokenizer_class": "LlamaTokenizer"}),
    "llama2": ("llama", {}, {"tokenizer_class": "LlamaTokenizer", "legacy": False, "chat_template": ZEPHYR}),
}


def family_folder(family, folder="model"):
    """A random model with that family's kind of tokenizer. Returns transformers' own model."""
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    model_type, options, settings = FAMILIES[family]
    file, names = sentencepiece_json(), {"bos_token": "<s>", "eos_token": "</s>"}
    if family == "llama3":
        file = tokenizer_json("llama").replace(r"|\\p{N}|", r"|\\p{N}{1,3}|")
        names = {"bos_token": "<|begin_of_text|>", "eos_token": "<|end_of_text|>"}
    elif family == "qwen2":
        file = tokenizer_json("qwen")
    engine, settings = Tokenizer.from_str(file), {"tokenizer_class": "PreTrainedTokenizerFast"} | names | settings
    shape = {"num_hidden_layers": 2, "num_attention_heads": 2, "num_key_value_heads": 1, "hidden_size": 32}
    shape |= {"intermediate_size": 32, "max_position_embeddings": 128, "vocab_size": engine.get_vocab_size() + 4}
    shape |= {"bos_token_id": None, "eos_token_id": engine.token_to_id(settings["eos_token"])}
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(model_type, **shape | options)).eval()
    for weight in model.parameters():
        weight.data.add_(torch.randn_like(weight) * 0.3)
    model.save_pretrained(folder)
    Path(folder, "tokenizer.json").write_text(file, encoding="utf-8")
    Path(folder, "tokenizer_config.json").write_text(json.dumps(settings))
    return model
