"""libffm: `label field:index:value …`."""

from ctrlr.io.formats.base import Match
from ctrlr.io.formats.libsvm import Libsvm


class Libffm(Libsvm):
    fielded = True

    @staticmethod
    def match(head: bytes) -> Match:
        return Match.NO  # unless it is named, the LibSVM reader finds the fields by itself


FORMAT = Libffm
