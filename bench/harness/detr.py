"""transformers' descendants of DETR with random weights, at their published sizes or narrow, and batches for them."""

import torch

FAMILIES = {
    "detr": "Detr",
    "deformable_detr": "DeformableDetr",
    "rt_detr": "RTDetr",
    "rt_detr_v2": "RTDetrV2",
    "d_fine": "DFine",
    "rf_detr": "RfDetr",
}
_WIDTH = 16


def _narrow_backbone(family, deep):
    if family == "rf_detr":
        sizes = {"hidden_size": _WIDTH, "num_attention_heads": 2, "num_hidden_layers": 2, "mlp_ratio": 1}
        layout = {"image_size": 32, "patch_size": 8, "num_windows": 2, "out_features": ["stage1", "stage2"]}
        return {"model_type": "rf_detr_dinov2", **sizes, **layout}
    sizes = {"hidden_sizes": [8, _WIDTH, _WIDTH, _WIDTH], "out_indices": [4] if family == "detr" else [2, 3, 4]}
    if family != "d_fine":
        model_type = "rt_detr_resnet" if family.startswith("rt_detr") else "resnet"
        return {
            "model_type": model_type,
            "embedding_size": 4,
            "depths": [3, 4, 6, 3] if deep else [1, 2, 1, 1],
            **sizes,
        }
    channels = {"stem_channels": [3, 4, 4], "stage_in_channels": [4, 8, _WIDTH, _WIDTH], "stage_mid_channels": [4] * 4}
    depths = {} if deep else {"stage_num_blocks": [1, 1, 2, 1], "stage_numb_of_layers": [1] * 4}
    return {"model_type": "hgnet_v2", "stage_out_channels": sizes["hidden_sizes"], **channels, **depths, **sizes}


def narrow_settings(family, deep=False):
    """Few channels and queries. With `deep` it has all the layers of the published model, and so all its calls."""
    settings = {"backbone_config": _narrow_backbone(family, deep), "num_labels": 3, "num_queries": 6}
    settings |= {"d_model": _WIDTH, "decoder_ffn_dim": _WIDTH} | ({} if deep else {"decoder_layers": 3})
    if family == "rf_detr":
        heads = {"decoder_self_attention_heads": 2, "decoder_cross_attention_heads": 2}
        return settings | heads | ({} if deep else {"group_detr": 4, "c2f_num_blocks": 1})
    settings |= {"encoder_ffn_dim": _WIDTH, "encoder_attention_heads": 2, "decoder_attention_heads": 2}
    if family == "deformable_detr":
        settings["d_model"] = 64  # its GroupNorms have 32 groups
    if family in ("detr", "deformable_detr"):
        return settings | ({} if deep else {"encoder_layers": 1})
    channels = {"encoder_in_channels": [_WIDTH] * 3, "decoder_in_channels": [_WIDTH] * 3}
    return settings | channels | {"encoder_hidden_dim": _WIDTH, "num_denoising": 6}


def detector(family, **settings):
    import transformers

    config = getattr(transformers, f"{FAMILIES[family]}Config")(**{"auxiliary_loss": True} | settings)
    return getattr(transformers, f"{FAMILIES[family]}ForObjectDetection")(config).train()


def labelled_batch(counts, size, classes, device="cpu"):
    """The keywords of a detector's `forward`, with so many boxes in each image."""
    labels = [
        {
            "class_labels": torch.randint(classes, (count,)).to(device),
            "boxes": (torch.tensor([0.25, 0.25, 0.05, 0.05]) + 0.45 * torch.rand(count, 4)).to(device),
        }
        for count in counts
    ]
    return {"pixel_values": torch.randn(len(counts), 3, *size).to(device), "labels": labels}


def loss_alone(model, batch):
    """A call of the model's matching and losses, forward and backward, on the predictions for `batch`."""
    function, recorded = model.loss_function, []
    model.loss_function = lambda *arguments, **named: recorded.append((arguments, named)) or (None, None, None)
    model(**batch)
    model.loss_function = function
    [(arguments, named)] = recorded
    logits, labels, device, boxes, config, *stacks = arguments
    stacks = [stack.detach().requires_grad_() for stack in stacks]
    named = {key: _leaf(value) if torch.is_tensor(value) else value for key, value in named.items()}
    if logits.untyped_storage().data_ptr() == stacks[0].untyped_storage().data_ptr():  # then they stay views
        logits, boxes = (x.as_strided(y.shape, y.stride(), y.storage_offset()) for x, y in zip(stacks, (logits, boxes)))
    else:
        logits, boxes = _leaf(logits), _leaf(boxes)
    inputs = [
        x for x in (logits, boxes, *stacks, *named.values()) if torch.is_tensor(x) and x.requires_grad and x.is_leaf
    ]

    def call():
        total, *_ = function(logits, labels, device, boxes, config, *stacks, **named)
        return torch.autograd.grad(total, inputs, allow_unused=True)

    return call


def _leaf(tensor):
    return tensor.detach().requires_grad_(tensor.requires_grad)
