"""An actor that holds a run of a causal model's layers."""

import inspect
import re
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from transformers import AutoConfig, AutoModelForCausalLM, DynamicCache

import aiodag
from aiodag_server.models.checkpoints import weight_files
from aiodag_server.models.sampling import Sampler, Sampling


@dataclass
class Memory:
    """What a stage keeps of one sequence."""

    cache: Any = None
    sampler: Sampler | None = None


@aiodag.actor
class Stage:
    """Built as a whole model with fewer layers, numbered from 0, so transformers' masks and positions are right."""

    def __init__(self, folder: Path, layers: range, dtype: torch.dtype, device: str) -> None:
        config = AutoConfig.from_pretrained(folder)
        self._is_first, is_last = layers.start == 0, layers.stop == config.num_hidden_layers
        config.num_hidden_layers = len(layers)
        if getattr(config, "layer_types", None):
            config.layer_types = config.layer_types[layers.start : layers.stop]
        with torch.device("meta"):
            self.model = model = AutoModelForCausalLM.from_config(config, dtype=dtype).eval()
        body = model.model
        if not self._is_first:
            body.embed_tokens = None
        if not is_last:
            body.norm, model.lm_head = torch.nn.Identity(), None
        # Its buffers are computed, not stored.
        body.rotary_emb = type(body.rotary_emb)(config).to(device)
        model.load_state_dict(_read_weights(folder, model, layers.start, dtype, device), assign=True)
        self._device = device
        # transformers renamed it, and ignores the wrong one silently.
        self._cache_keyword = "cache" if "cache" in inspect.signature(body.forward).parameters else "past_key_values"
        megabytes = sum({each.data_ptr(): each.nbytes for each in model.parameters()}.values()) / 1e6
        print(f"Loaded layers {layers.start} to {layers.stop - 1} on {device}: {megabytes:.0f} MB", file=sys.stderr)

    @torch.inference_mode()
    def forward(self, inputs: Any, memory: Memory) -> torch.Tensor:
        """From new tokens, or the stage before's hidden states, to this stage's."""
        if memory.cache is None:
            memory.cache = DynamicCache(config=self.model.config)
        if self._is_first:
            arguments = {"input_ids": torch.tensor([inputs], device=self._device)}
        else:
            arguments = {"inputs_embeds": inputs.to(self._device)}
        output = self.model.model(**arguments, **{self._cache_keyword: memory.cache}, use_cache=True)
        return output.last_hidden_state  # type: ignore[no-any-return]

    @torch.inference_mode()
    def sample(self, hidden: torch.Tensor, tokens: list[int], sampling: Sampling | None, memory: Memory) -> int:
        """The next token. `sampling` comes with a sequence's first step only."""
        if sampling is not None:
            memory.sampler = Sampler(sampling, self._device)
        assert memory.sampler is not None
        return memory.sampler.pick(self.model.lm_head(hidden[:, -1:])[0, 0].float(), tokens)


def _read_weights(folder: Path, model: Any, first_layer: int, dtype: torch.dtype, device: str) -> dict[str, Any]:
    """Only the tensors that `model` has a place for."""
    wanted: dict[str, list[str]] = {}
    for name in model.state_dict():
        stored = re.sub(r"(?<=^model\.layers\.)\d+", lambda found: str(int(found[0]) + first_layer), name)
        if name == "lm_head.weight" and model.config.tie_word_embeddings:
            stored = "model.embed_tokens.weight"
        wanted.setdefault(stored, []).append(name)
    weights: dict[str, Any] = {}
    for path in weight_files(folder):
        with safe_open(path, "pt") as file:
            for stored in wanted.keys() & set(file.keys()):
                weights |= dict.fromkeys(wanted.pop(stored), file.get_tensor(stored).to(device, dtype))
    if wanted:
        raise aiodag.GraphError(f"the weights in {folder} lack {min(wanted)} and {len(wanted) - 1} more tensors")
    return weights
