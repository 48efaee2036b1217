"""Delimited text in which only a tab separates cells."""

from ctrlr.io.formats.base import Match
from ctrlr.io.formats.csv import Csv


class Tsv(Csv):
    delimiters = "\t"

    @staticmethod
    def match(head: bytes) -> Match:
        return Match.NO  # unless it is named, the CSV reader finds the tabs by itself


FORMAT = Tsv
