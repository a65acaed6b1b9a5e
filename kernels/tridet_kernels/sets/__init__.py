"""Set prediction: Hungarian matching, and the losses of DETR and its descendants."""
