"""Certificates for a vote of heads ordered in time: the NumPy interface to the kernels."""

from tempreg.certifier.certificates import (
    AnyCertificates,
    Certificates,
    Explanation,
    SourceCertificates,
    certify,
    could_change,
    explain,
)
from tempreg.certifier.scores import CertifiedScores, certify_scores
from tempreg.certifier.trust import source_scores, trust_set

__all__ = [
    "AnyCertificates",
    "Certificates",
    "CertifiedScores",
    "Explanation",
    "SourceCertificates",
    "certify",
    "certify_scores",
    "could_change",
    "explain",
    "source_scores",
    "trust_set",
]
