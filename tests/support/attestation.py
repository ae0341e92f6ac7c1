"""Checks what `agsh attest` prints, with the libraries of in-toto and none of agsh's code."""

import copy

from cryptography.hazmat.primitives.serialization import load_pem_public_key
from google.protobuf import json_format
from in_toto_attestation.v1 import statement_pb2
from in_toto_attestation.v1.statement import Statement
from securesystemslib.dsse import Envelope
from securesystemslib.signer import SSlibKey


def predicate_of(envelope, key_file):
    """Returns the digests of the subjects, and the predicate."""
    key = SSlibKey.from_crypto(load_pem_public_key(key_file.read_bytes()), envelope["signatures"][0]["keyid"])
    signed = Envelope.from_dict(copy.deepcopy(envelope))
    signed.verify([key], 1)
    assert signed.payload_type == "application/vnd.in-toto+json"
    statement = json_format.Parse(signed.payload, statement_pb2.Statement())
    Statement.copy_from_pb(statement).validate()
    return [dict(subject.digest) for subject in statement.subject], json_format.MessageToDict(statement.predicate)
