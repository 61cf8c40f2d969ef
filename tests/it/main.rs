//! Tests that drive the real binary, a module per topic.

mod settings;
