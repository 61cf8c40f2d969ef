//! Tests that drive the real binary, a module per topic.

#![allow(clippy::unwrap_used, clippy::panic, reason = "a helper that fails must fail its test")]

mod support;

mod admin;
mod audit;
mod audit_commands;
mod ca;
mod cache;
mod cache_commands;
mod gate;
mod matcher;
mod matcher_corpus;
mod matcher_properties;
mod service;
mod settings;
