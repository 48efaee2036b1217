"""DeepFM (Guo et al. 2017): a factorization machine plus a network, on the same embeddings."""

from ctrlr.models.base import OnnxParts
from ctrlr.models.dnn import NetworkSpec
from ctrlr.models.fm import onnx_terms


class DeepFmSpec(NetworkSpec):
    has_pairs = True

    def onnx(self, parts: OnnxParts) -> str:
        terms = parts.embedded()
        return parts.graph("Sum", self.onnx_layers(parts, terms), *onnx_terms(parts, terms))


SPEC = DeepFmSpec()
