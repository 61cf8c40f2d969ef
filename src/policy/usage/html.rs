//! Finds the elements that a browser would put before a page's `<body>`.

use std::io::Read;
use std::ops::Range;

use html5gum::{Emitter, IoReader, State, Tokenizer};

/// Small, because what is read beyond `<body>` has been decompressed for nothing.
const READ_SIZE: usize = 2048;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Syntax {
    Html,
    Xhtml,
}

/// Names are in lower case, and character references are decoded.
#[derive(Default)]
pub struct Tag {
    name: Vec<u8>,
    is_end: bool,
    is_self_closing: bool,
    /// The attributes' names and values, end to end.
    text: Vec<u8>,
    attributes: Vec<Attribute>,
}

struct Attribute {
    name: Range<usize>,
    value: Range<usize>,
}

/// Calls `on_tag` for each start tag before `<body>`, and says whether the text got that far. It may
/// be in any encoding that extends ASCII, and may end or fail anywhere.
pub fn read_head(text: impl Read, syntax: Syntax, on_tag: impl FnMut(&Tag)) -> bool {
    let emitter = HeadEmitter {
        syntax,
        on_tag,
        tag: Tag::default(),
        last_start_tag: Vec::new(),
        open_templates: 0,
        has_body: false,
    };
    let mut buffer = [0; READ_SIZE];
    let reader = IoReader::new_with_buffer(text, &mut buffer);
    matches!(Tokenizer::new_with_emitter(reader, emitter).next(), Some(Ok(BodyTag)))
}

impl Tag {
    pub fn name(&self) -> &[u8] {
        &self.name
    }

    /// Of attributes with the same name, the first counts.
    pub fn attribute(&self, name: &str) -> Option<&[u8]> {
        let found =
            self.attributes.iter().find(|it| self.text[it.name.clone()] == *name.as_bytes());
        found.map(|it| &self.text[it.value.clone()])
    }

    fn reset(&mut self, is_end: bool) {
        (self.is_end, self.is_self_closing) = (is_end, false);
        self.name.clear();
        self.text.clear();
        self.attributes.clear();
    }
}

/// Takes the tokenizer's output. The library's own emitters copy every text and comment, and this
/// one keeps nothing but the current tag.
struct HeadEmitter<F> {
    syntax: Syntax,
    on_tag: F,
    tag: Tag,
    last_start_tag: Vec<u8>,
    /// What is inside a `<template>` is no part of the document.
    open_templates: usize,
    has_body: bool,
}

struct BodyTag;

impl<F: FnMut(&Tag)> HeadEmitter<F> {
    /// Gives the state in which the tokenizer reads the element's content, as a browser with
    /// scripting would choose it (HTML Standard, "Tree construction").
    fn on_start_tag(&mut self) -> Option<State> {
        let is_empty = self.syntax == Syntax::Xhtml && self.tag.is_self_closing;
        let state = match self.tag.name() {
            b"script" => State::ScriptData,
            b"title" | b"textarea" => State::RcData,
            b"style" | b"noscript" | b"noframes" | b"noembed" | b"iframe" | b"xmp" => {
                State::RawText
            }
            b"plaintext" => State::PlainText,
            name => {
                match name {
                    b"template" => self.open_templates += usize::from(!is_empty),
                    _ if self.open_templates > 0 => {}
                    b"body" | b"frameset" => self.has_body = true,
                    _ => (self.on_tag)(&self.tag),
                }
                return None;
            }
        };
        self.last_start_tag.clone_from(&self.tag.name);
        (!is_empty).then_some(state)
    }
}

impl<F: FnMut(&Tag)> Emitter for HeadEmitter<F> {
    type Token = BodyTag;

    fn pop_token(&mut self) -> Option<BodyTag> {
        self.has_body.then_some(BodyTag)
    }

    fn init_start_tag(&mut self) {
        self.tag.reset(false);
    }

    fn init_end_tag(&mut self) {
        self.tag.reset(true);
    }

    fn push_tag_name(&mut self, piece: &[u8]) {
        self.tag.name.extend_from_slice(piece);
    }

    fn set_self_closing(&mut self) {
        self.tag.is_self_closing = true;
    }

    fn init_attribute(&mut self) {
        let end = self.tag.text.len();
        self.tag.attributes.push(Attribute { name: end..end, value: end..end });
    }

    fn push_attribute_name(&mut self, piece: &[u8]) {
        self.tag.text.extend_from_slice(piece);
        let end = self.tag.text.len();
        if let Some(attribute) = self.tag.attributes.last_mut() {
            (attribute.name.end, attribute.value) = (end, end..end);
        }
    }

    fn push_attribute_value(&mut self, piece: &[u8]) {
        self.tag.text.extend_from_slice(piece);
        if let Some(attribute) = self.tag.attributes.last_mut() {
            attribute.value.end = self.tag.text.len();
        }
    }

    fn emit_current_tag(&mut self) -> Option<State> {
        if !self.tag.is_end {
            return self.on_start_tag();
        }
        if self.tag.name == b"template" {
            self.open_templates = self.open_templates.saturating_sub(1);
        }
        None
    }

    fn current_is_appropriate_end_tag_token(&mut self) -> bool {
        self.tag.is_end && self.tag.name == self.last_start_tag
    }

    /// Whether `<![CDATA[` starts a section of text.
    fn adjusted_current_node_present_but_not_in_html_namespace(&mut self) -> bool {
        self.syntax == Syntax::Xhtml
    }

    fn should_emit_errors(&mut self) -> bool {
        false
    }

    fn emit_error(&mut self, _: html5gum::Error) {}
    fn emit_eof(&mut self) {}
    fn emit_string(&mut self, _: &[u8]) {}
    fn set_last_start_tag(&mut self, _: Option<&[u8]>) {}
    fn init_comment(&mut self) {}
    fn push_comment(&mut self, _: &[u8]) {}
    fn emit_current_comment(&mut self) {}
    fn init_doctype(&mut self) {}
    fn set_force_quirks(&mut self) {}
    fn push_doctype_name(&mut self, _: &[u8]) {}
    fn set_doctype_public_identifier(&mut self, _: &[u8]) {}
    fn set_doctype_system_identifier(&mut self, _: &[u8]) {}
    fn push_doctype_public_identifier(&mut self, _: &[u8]) {}
    fn push_doctype_system_identifier(&mut self, _: &[u8]) {}
    fn emit_current_doctype(&mut self) {}
    fn init_processing_instruction(&mut self) {}
    fn push_processing_instruction_target(&mut self, _: &[u8]) {}
    fn push_processing_instruction_data(&mut self, _: &[u8]) {}
    fn emit_current_processing_instruction(&mut self) {}
}
