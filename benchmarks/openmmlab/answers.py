"""For each task: the model's own `predict`, and whether a file's outputs say the same.

Nothing here uses mmrewrite. Where `predict` goes on in NumPy, the library's own decoder is given
the file's outputs, as mmdeploy's users do. A comparison raises AssertionError.
"""

import numpy as np
import torch

TOLERANCE = 1e-3  # as a share of the largest value


def close(got, wanted, what):
    got, wanted = np.asarray(got), np.asarray(wanted)
    assert (got.shape, got.dtype) == (wanted.shape, wanted.dtype), (
        f"{what} is {got.dtype}{list(got.shape)}, not {wanted.dtype}{list(wanted.shape)}"
    )
    error = np.abs(got - wanted).max(initial=0)
    assert error <= TOLERANCE * np.abs(wanted).max(initial=0), f"{what} is off by {error:.3g}"


def samples(kind, inputs, **more):
    size = tuple(inputs.shape[2:])
    shapes = dict.fromkeys(("img_shape", "ori_shape", "pad_shape", "batch_input_shape"), size)
    return [kind(metainfo={**shapes, "scale_factor": (1.0, 1.0), **more}) for _ in inputs]


class Classification:
    def predict(self, model, inputs):
        return model.predict(inputs)

    def compare(self, model, inputs, outputs, wanted):
        scores = torch.stack([each.pred_score for each in wanted])
        assert 2 / scores.shape[1] < scores.max() < 0.999, "the scores are degenerate"
        close(outputs["output"], scores, "output")


class Segmentation:
    def predict(self, model, inputs):
        from mmseg.structures import SegDataSample

        return model.predict(inputs, samples(SegDataSample, inputs))

    def compare(self, model, inputs, outputs, wanted):
        """A pixel may have another label only if that label's logit ties with the largest."""
        got = torch.from_numpy(outputs["output"])
        labels = torch.stack([each.pred_sem_seg.data for each in wanted])
        logits = torch.stack([each.seg_logits.data for each in wanted])
        assert (got.shape, got.dtype) == (labels.shape, torch.int64), f"{got.dtype}, {got.shape}"
        assert len(labels.unique()) > 2, "the label map is degenerate"
        close(logits.gather(1, got), logits.gather(1, labels), "the chosen labels' logit")
        assert (got != labels).float().mean() < 1e-3, "too many pixels differ"


class ObjectDetection:
    def predict(self, model, inputs):
        """Under `unpasted`, also keep what the mask head gives, if there is one for each box."""
        from mmdet.structures import DetDataSample

        head, logits = getattr(getattr(model, "roi_head", None), "mask_head", None), []
        hook = head and head.register_forward_hook(lambda *call: logits.append(call[-1]))
        given = samples(DetDataSample, inputs, border=(0, 0, 0, 0))
        found = model.predict(inputs, given, rescale=False)
        found = [each.pred_instances for each in found]
        if hook:
            hook.remove()
            for each, own in zip(found, logits[0].split([len(x) for x in found]), strict=True):
                each.unpasted = own[range(len(each)), each.labels].sigmoid()
        return found

    def compare(self, model, inputs, outputs, wanted):
        """Near scores may change places. Without a limit of the model's, the config's is 100."""
        limit = model.test_cfg.get("rcnn", model.test_cfg).get("max_per_img", 100)
        for image, found in enumerate(wanted):
            found = found[found.scores.argsort(descending=True)[:limit]]
            count, dets, labels = len(found), outputs["dets"][image], outputs["labels"][image]
            assert count > 1 and found.scores.unique().numel() > 0.9 * count, "degenerate boxes"
            assert (labels >= 0).sum() == count, f"{(labels >= 0).sum()} boxes, not {count}"
            assert (labels[count:] == -1).all() and not dets[count:].any(), "wrong padding"
            assert (np.diff(dets[:, 4]) <= 0).all(), "the scores are not in order"
            rows = torch.cat([found.bboxes, found.scores[:, None] * 100, found.labels[:, None]], 1)
            ours = np.c_[dets[:, :4], dets[:, 4] * 100, labels][:count]
            order = np.abs(rows.numpy()[:, None] - ours).sum(2).argmin(1)
            close(dets[order, :4], found.bboxes, "a box")
            close(dets[order, 4], found.scores, "a score")
            close(labels[order], found.labels, "a label")
            if "unpasted" in found:
                close(outputs["masks"][image][order], found.unpasted, "a mask")


class PoseDetection:
    def predict(self, model, inputs):
        from mmengine.structures import InstanceData
        from mmpose.structures import PoseDataSample

        size = np.array(inputs.shape[:1:-1], np.float32)
        given = samples(
            PoseDataSample, inputs, input_size=size, input_center=size / 2, input_scale=size
        )
        for each in given:
            each.gt_instances = InstanceData(bboxes=np.r_[0, 0, size][None], bbox_scores=np.ones(1))
        model.test_cfg["flip_test"] = False  # as mmdeploy sets it
        return model.predict(inputs, given)

    def compare(self, model, inputs, outputs, wanted):
        encoded = tuple(map(torch.from_numpy, outputs.values()))
        found = model.head.decode(encoded if len(encoded) > 1 else encoded[0])
        for got, sample in zip(found, wanted, strict=True):
            points = sample.pred_instances.keypoints
            assert len(np.unique(points)) > 8, "the keypoints are degenerate"
            close(got.keypoints.astype(points.dtype), points, "keypoints")
            close(got.keypoint_scores, sample.pred_instances.keypoint_scores, "keypoint_scores")


class TextDetection:
    def predict(self, model, inputs):
        from mmocr.structures import TextDetDataSample

        return model.predict(inputs, samples(TextDetDataSample, inputs))

    def compare(self, model, inputs, outputs, wanted):
        from mmocr.structures import TextDetDataSample

        maps = torch.from_numpy(outputs["output"])
        close(maps, model(inputs, mode="tensor"), "output")
        found = model.det_head.postprocessor(maps, samples(TextDetDataSample, inputs))
        assert any(each.pred_instances.polygons for each in wanted), "no text is found"
        for got, sample in zip(found, wanted, strict=True):
            close(got.pred_instances.polygons, sample.pred_instances.polygons, "polygons")


class TextRecognition:
    def predict(self, model, inputs):
        from mmocr.structures import TextRecogDataSample

        return model.predict(inputs, samples(TextRecogDataSample, inputs, valid_ratio=1.0))

    def compare(self, model, inputs, outputs, wanted):
        from mmocr.structures import TextRecogDataSample

        scores = torch.from_numpy(outputs["output"])
        found = model.decoder.postprocessor(scores, samples(TextRecogDataSample, inputs))
        for got, sample in zip(found, wanted, strict=True):
            text = sample.pred_text.item
            assert len(set(text)) > 1, "the text is degenerate"
            assert got.pred_text.item == text, f"reads {got.pred_text.item!r} for {text!r}"
            close(got.pred_text.score, sample.pred_text.score, "the characters' scores")


TASKS = {
    kind.__name__: kind()
    for kind in (
        Classification,
        Segmentation,
        ObjectDetection,
        PoseDetection,
        TextDetection,
        TextRecognition,
    )
}
