"""The keys of LLaMA-Factory's export configs that `tigon export` does not act on."""

from tigon.config.dialects.rules import Dialect, no_effect, unsupported

EXPORT = Dialect(
    "LLaMA-Factory",
    no_effect(
        {
            "the model's own chat template is copied": "template",
            "no code from the model's folder is run": "trust_remote_code",
            "the adapter says what it is": "finetuning_type",
        }
    )
    | unsupported(
        {
            "saving pickles": "export_legacy_format",
            "GPTQ": "export_quantization_bit",
        }
    ),
)
