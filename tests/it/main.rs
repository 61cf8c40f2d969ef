//! Tests that drive the real binary, a module per topic.

mod ca;
mod cache_commands;
mod matcher;
mod matcher_corpus;
mod matcher_properties;
mod settings;
