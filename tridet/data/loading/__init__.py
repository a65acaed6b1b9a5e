"""From labelled images to padded batches: sampling, decoding and augmentation."""
