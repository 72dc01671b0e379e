"""torchvision's detectors on a tiny backbone, with random weights that give well-spread scores."""

import torch
from torch import nn
from torchvision.models import detection
from torchvision.models.detection.anchor_utils import AnchorGenerator, DefaultBoxGenerator
from torchvision.models.detection.faster_rcnn import FastRCNNPredictor, TwoMLPHead
from torchvision.models.detection.fcos import FCOSHead
from torchvision.models.detection.keypoint_rcnn import KeypointRCNNPredictor
from torchvision.models.detection.mask_rcnn import MaskRCNNPredictor
from torchvision.ops import MultiScaleRoIAlign

WIDTH, CLASSES = 16, 4
SIZES = {"min_size": 72, "max_size": 128}


class Backbone(nn.Module):
    out_channels = WIDTH

    def __init__(self):
        super().__init__()
        self.fine, self.coarse = nn.Conv2d(3, WIDTH, 8, 8), nn.Conv2d(WIDTH, WIDTH, 3, 2, 1)

    def forward(self, images):
        fine = self.fine(images).relu()
        return {"0": fine, "1": self.coarse(fine).relu()}


def spread(model):
    """torchvision starts its heads so near zero that all the scores are equal."""
    torch.manual_seed(0)
    for name, layer in model.named_modules():
        if isinstance(layer, nn.Conv2d | nn.Linear | nn.ConvTranspose2d):
            nn.init.kaiming_normal_(layer.weight)
            if layer.bias is not None:
                nn.init.zeros_(layer.bias)
            layer.weight.data *= 0.1 if "bbox_pred" in name or "regression_head" in name else 0.8
            if name.endswith("regression_head.bbox_reg") and isinstance(model, detection.FCOS):
                nn.init.ones_(layer.bias)
    return model.eval()


def ssd(**options):
    anchors = DefaultBoxGenerator([[2], [2]], min_ratio=0.2, max_ratio=0.5)
    options = {"topk_candidates": 20, "detections_per_img": 60, "score_thresh": 0.3, **options}
    backbone = Backbone()
    backbone.out_channels = [WIDTH, WIDTH]
    return spread(detection.ssd.SSD(backbone, anchors, (64, 48), CLASSES, **options))


def retinanet():
    anchors = AnchorGenerator(((16,), (32,)), ((0.5, 2.0),) * 2)
    options = {"topk_candidates": 15, "detections_per_img": 30, "nms_thresh": 0.2, **SIZES}
    head = FCOSHead(WIDTH, 2, CLASSES, num_convs=0)
    return spread(detection.RetinaNet(Backbone(), CLASSES, anchor_generator=anchors, head=head, **options))


def fcos():
    anchors = AnchorGenerator(((8,), (16,)), ((1.0,),) * 2)
    options = {"topk_candidates": 200, "detections_per_img": 99, "score_thresh": 0.6, **SIZES}
    head = FCOSHead(WIDTH, 1, CLASSES, num_convs=0)
    return spread(detection.FCOS(Backbone(), CLASSES, anchor_generator=anchors, head=head, **options))


def rcnn(masks=False, keypoints=False, sampling_ratio=2):
    def pool(ratio):
        return MultiScaleRoIAlign(["0", "1"], 4, ratio, canonical_scale=24)

    model = detection.FasterRCNN(
        Backbone(),
        rpn_anchor_generator=AnchorGenerator(((16,), (32,)), ((0.5, 2.0),) * 2),
        rpn_pre_nms_top_n_test=110,
        rpn_post_nms_top_n_test=24,
        rpn_score_thresh=0.55,
        box_roi_pool=pool(sampling_ratio),
        box_head=TwoMLPHead(WIDTH * 16, 32),
        box_predictor=FastRCNNPredictor(32, CLASSES),
        box_score_thresh=0.3,
        box_detections_per_img=20,
        **SIZES,
    )
    heads = model.roi_heads
    if masks:
        heads.mask_roi_pool, heads.mask_head = pool(1), nn.Identity()
        heads.mask_predictor = MaskRCNNPredictor(WIDTH, WIDTH, CLASSES)
    if keypoints:
        heads.keypoint_roi_pool, heads.keypoint_head = pool(1), nn.Identity()
        heads.keypoint_predictor = KeypointRCNNPredictor(WIDTH, 3)
    return spread(model)
