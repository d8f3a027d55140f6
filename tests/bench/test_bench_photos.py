from support.families import make_config
from support.media import media_encoder, noise
from tigon.bench.photos import time_photo


def test_every_way_from_a_photo_to_patches_is_timed(tmp_path):
    media_encoder(tmp_path, {"image_processor_type": "Qwen2VLImageProcessor"})
    make_config("qwen3_vl").save_pretrained(tmp_path)
    noise(1000, 700).save(photo := tmp_path / "a.jpg")
    times = time_photo(tmp_path, photo, rounds=1)
    assert len(times) == 6 and min(times.values()) > 0
