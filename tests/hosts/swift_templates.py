"""An ms-swift plug-in with templates for the small models, since its own hold the real models' token ids."""

from dataclasses import replace

from swift.template import TEMPLATE_MAPPING, register_template


def register(name, source, *, padding_free=False):
    class Small(TEMPLATE_MAPPING[source].template_cls):
        def __init__(self, processor, *positional, **named):
            # `--padding_free true` would do this, but it insists on FlashAttention, which needs a GPU.
            super().__init__(processor, *positional, **named | {"padding_free": padding_free})
            self.image_token_id, self.video_token_id = processor.image_token_id, processor.video_token_id

    register_template(replace(TEMPLATE_MAPPING[source], template_type=name, template_cls=Small))


for family in ("qwen3_vl", "qwen3_5"):
    register(f"small_{family}", family)
    register(f"small_{family}_padding_free", family, padding_free=True)
