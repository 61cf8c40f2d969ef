//! Tests that drive the real binary, a module per topic.

mod ca;
mod cache_commands;
mod settings;
