"""A sentence-transformers checkpoint has steps around its transformer. Each is followed, or the model is refused."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import aiodag
from aiodag_server.models.checkpoints import read_json

POOLING_MODES = ("mean", "cls", "max", "lasttoken")

_OLD_POOLING_KEYS = {"cls_token": "cls", "mean_tokens": "mean", "max_tokens": "max"}
_OLD_FAMILIES = ("bert", "roberta", "distilbert", "camembert", "albert", "xlm-roberta", "xlnet")
"""Each once had a name of its own for the transformer's settings."""
_UNDERSTOOD = {"max_seq_length", "do_lower_case", "unpad_inputs", "query_length", "document_length"}
"""The last three change nothing in `encode` or `predict`."""
_PLAIN = {
    "SentenceTransformer": ("feature-extraction", "last_hidden_state", "token_embeddings"),
    "CrossEncoder": ("sequence-classification", "logits", "scores"),
}


@dataclass(frozen=True)
class TextConfig:
    """This says how a model gets from a text to tokens."""

    max_tokens: int | None
    lowercases: bool = False
    prompt: str = ""


@dataclass(frozen=True)
class EmbeddingConfig:
    """This says how an embedding model gets from a text to a vector."""

    text_config: TextConfig
    pooling: str
    normalizes: bool
    dimensions: int | None = None


def read_embedding_config(model: str, folder: Path) -> EmbeddingConfig:
    modules = _modules(folder)
    kinds, configs = [kind for kind, _ in modules], {kind: read_json(path / "config.json") for kind, path in modules}
    pooling = configs.get("Pooling", {})
    flagged = [key.removeprefix("pooling_mode_") for key, on in pooling.items() if "_mode_" in key and on]
    mode = pooling.get("pooling_mode") or "+".join(_OLD_POOLING_KEYS.get(each, each) for each in flagged)
    if kinds not in (["Transformer", "Pooling"], ["Transformer", "Pooling", "Normalize"]) or mode not in POOLING_MODES:
        raise _refusal(
            model,
            f"its modules are {', '.join(kinds)}, with pooling {mode!r}. An embedding model must be a Transformer, "
            f"one Pooling of {', '.join(POOLING_MODES)}, and at most a Normalize",
        )
    for key in ("module_input_name", "module_output_name"):
        if (name := configs.get("Normalize", {}).get(key)) not in (None, "sentence_embedding"):
            raise _refusal(model, f"its Normalize works on {name}")
    config = read_json(folder / "config.json")
    # sentence-transformers runs the whole of these two, and of most others only the encoder.
    if config.get("model_type") not in ("bart", "mbart") and config.keys() & {"decoder_layers", "num_decoder_layers"}:
        raise _refusal(model, f"it is the encoder of a {config.get('model_type')} model, which also has a decoder")
    text_config = _read_text_config(model, folder, "SentenceTransformer")
    if text_config.prompt and not pooling.get("include_prompt", True):
        raise _refusal(model, "its pooling leaves its prompt out")
    return EmbeddingConfig(text_config, mode, "Normalize" in kinds, _settings(folder).get("truncate_dim"))


def read_reranking_config(model: str, folder: Path) -> tuple[TextConfig, bool]:
    """The second result says whether the model's scores go through a sigmoid."""
    kinds = [kind for kind, _ in _modules(folder)]
    if kinds not in ([], ["Transformer"]):
        raise _refusal(model, f"its modules are {', '.join(kinds)}, and a reranker must be only a Transformer")
    if not kinds and _has_chat_template(folder):
        raise _refusal(model, "its pairs of texts would go through its chat template")
    config = read_json(folder / "config.json")
    named = (
        (kinds and _settings(folder).get("activation_fn"))
        or config.get("sentence_transformers", {}).get("activation_fn")
        or config.get("sbert_ce_default_activation_function")
        or "torch.nn.Sigmoid"
    )
    if not (named.startswith("torch.") and named.endswith((".Sigmoid", ".Identity"))):
        raise _refusal(model, f"its scores go through {named}")
    # Without modules.json, sentence-transformers reads none of its own files.
    return _read_text_config(model, folder, "CrossEncoder") if kinds else TextConfig(None), named.endswith(".Sigmoid")


def _modules(folder: Path) -> list[tuple[str, Path]]:
    """The library's own modules go by their class's name, and others by their whole one."""
    return [
        (
            each["type"].rpartition(".")[2] if each["type"].startswith("sentence_transformers.") else each["type"],
            folder / each["path"],
        )
        for each in read_json(folder / "modules.json")
    ]


def _settings(folder: Path) -> Any:
    return read_json(folder / "config_sentence_transformers.json")


def _has_chat_template(folder: Path) -> bool:
    return (folder / "chat_template.jinja").is_file() or bool(
        read_json(folder / "tokenizer_config.json").get("chat_template")
    )


def _read_text_config(model: str, folder: Path, model_type: str) -> TextConfig:
    settings = _settings(folder)
    if (actual := settings.get("model_type", "SentenceTransformer")) != model_type:
        raise _refusal(model, f"it was saved as a {actual}, not as a {model_type}")
    if (path := _modules(folder)[0][1]) != folder:
        raise _refusal(model, f"its Transformer is in the folder {path.name}")
    own: Any = next(filter(None, (read_json(folder / f"sentence_{each}_config.json") for each in _OLD_FAMILIES)), {})
    task, output, output_name = _PLAIN[model_type]
    plain = {
        "transformer_task": task,
        "modality_config": {"text": {"method": "forward", "method_output_name": output}},
        "module_output_name": output_name,
    }
    for name, value in own.items():
        if value and name not in _UNDERSTOOD and value != plain.get(name):
            raise _refusal(model, f"its Transformer sets {name} to {value}")
    prompt = (settings.get("prompts") or {}).get(settings.get("default_prompt_name"))
    return TextConfig(own.get("max_seq_length"), bool(own.get("do_lower_case")), prompt or "")


def _refusal(model: str, cause: str) -> aiodag.GraphError:
    return aiodag.GraphError(f"{model} is not supported: {cause}")
