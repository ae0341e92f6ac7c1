"""The published OCSF schema, as JSON Schema. It takes no attribute that the class does not have."""

import functools

import jsonschema
from ocsf_json_schema import OcsfJsonSchemaEmbedded, get_ocsf_schema


@functools.cache
def published(version):
    return OcsfJsonSchemaEmbedded(get_ocsf_schema(version=version))


@functools.cache
def validator(make, version, class_uid, profiles):
    name = published(version).lookup_class_name_from_uid(class_uid=class_uid)
    return make(published(version).get_class_schema(class_name=name, profiles=list(profiles)))


def validate(event, make=jsonschema.Draft202012Validator):
    metadata = event["metadata"]
    validator(make, metadata["version"], event["class_uid"], tuple(metadata["profiles"])).validate(event)
    assert event["type_uid"] == event["class_uid"] * 100 + event["activity_id"]
