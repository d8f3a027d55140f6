"""From dataset files to samples: readers, chat templates, images, and the order of training."""
