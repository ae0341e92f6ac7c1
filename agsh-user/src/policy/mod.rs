//! Manifests: parsed, resolved, sealed, compiled and explained.
