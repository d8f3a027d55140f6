"""The keys of LLaMA-Factory's export configs that `tigon export` does not act on."""

from tigon.config.dialects.rules import Dialect, no_effect, unsupported

EXPORT = Dialect(
    "LLaMA-Factory",
    no_effect(
        {
            "the model's own chat template is copied": "template",
            "no code from the model's folder is run": "trust_remote_code",
            "the adapter says what it is": "finetuning_type",
            "merging runs on the CPU": "export_device",
        }
    )
    | unsupported(
        {
            "saving pickles": "export_legacy_format",
            "quantisation": "export_quantization_bit",
            "uploading the model": "export_hub_model_id",
        }
    ),
)
