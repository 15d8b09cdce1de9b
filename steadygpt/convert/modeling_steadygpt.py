"""Lets transformers run the model.py beside this file. steadygpt copies it into an export, and never imports it.

model = AutoModelForCausalLM.from_pretrained(FOLDER, trust_remote_code=True)

The model runs in fp32 with no KV cache, and never sees padding. So it gives model.py's own logits, whatever the edit.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F
from transformers import GenerationMixin, PretrainedConfig, PreTrainedModel
from transformers.modeling_outputs import CausalLMOutput

from .model import GPT, GPTConfig


class SteadyGPTConfig(PretrainedConfig):
    model_type = "steadygpt"  # config.json holds the GPTConfig, under the key gpt


class SteadyGPTForCausalLM(PreTrainedModel, GenerationMixin):
    config_class = SteadyGPTConfig
    base_model_prefix = "gpt"  # the saved weights have model.py's own names, without this prefix
    accepts_loss_kwargs = False  # the loss is a mean, so the Trainer must divide it by the accumulation steps

    def __init__(self, config: SteadyGPTConfig) -> None:
        super().__init__(config)
        self.gpt = GPT(GPTConfig(**config.gpt))
        self.post_init()

    @classmethod
    def from_pretrained(cls, *args: Any, **kwargs: Any) -> Any:
        """transformers builds the model empty, which loses any tensor that isn't in the weights file, such as a
        non-persistent buffer. So we build it again."""
        model = super().from_pretrained(*args, **kwargs)
        model.gpt = GPT.from_weights(model.config.gpt, model.gpt.state_dict()).to(model.device)
        return model.eval()

    def get_input_embeddings(self) -> Any:
        return self.gpt.embed

    def forward(
        self, input_ids: Tensor, attention_mask: Tensor | None = None, labels: Tensor | None = None, **unused: Any
    ) -> CausalLMOutput:
        if attention_mask is None or attention_mask.all():
            logits = self.gpt(input_ids)
        else:
            logits = torch.zeros(*input_ids.shape, self.config.vocab_size, device=input_ids.device)
            for row, is_text in enumerate(attention_mask.bool()):
                logits[row, is_text] = self.gpt(input_ids[row, is_text][None])[0]
        loss = None if labels is None else F.cross_entropy(logits[:, :-1].mT, labels[:, 1:])
        return CausalLMOutput(loss=loss, logits=logits)

    def prepare_inputs_for_generation(self, input_ids: Tensor, **kwargs: Any) -> dict[str, Any]:
        return {"input_ids": input_ids, "attention_mask": kwargs.get("attention_mask")}

    @classmethod
    def _supports_default_dynamic_cache(cls) -> bool:
        return False
