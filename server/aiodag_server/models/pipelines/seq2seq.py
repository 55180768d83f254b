"""This is the pipeline for models that turn one text into another, such as T5 and BART."""

from typing import Any

import transformers


class SequenceToSequence(transformers.Pipeline):  # type: ignore[misc]
    """It decodes as the model's own `generate()` does."""

    def _sanitize_parameters(self, truncation: bool = False, **settings: Any) -> tuple[Any, Any, Any]:
        return {"truncation": truncation}, settings, {}

    def preprocess(self, text: str, truncation: bool = False) -> Any:
        return self.tokenizer(text, truncation=truncation, return_tensors="pt", return_token_type_ids=False)

    def _forward(self, inputs: Any, **settings: Any) -> Any:
        own = self.model.generation_config
        # With no limit at all, `generate()` would stop after 20 tokens.
        limit = {} if own.max_new_tokens or own.max_length else {"max_new_tokens": 256}
        tokens = self.model.generate(**inputs, **limit | settings)
        return {"tokens": tokens.unflatten(0, (len(inputs["input_ids"]), -1))}

    def postprocess(self, outputs: Any) -> list[dict[str, str]]:
        return [
            {"generated_text": self.tokenizer.decode(each, skip_special_tokens=True)} for each in outputs["tokens"][0]
        ]
