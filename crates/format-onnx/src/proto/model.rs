//! The outer messages: the model, its graphs and its functions.

use std::ops::Range;
use std::sync::Arc;

use tensorferry_store::{Limit, Limits};

use super::field::{function, graph, model, training};
use super::parser::Parser;
use super::wire::{Field, damaged};
use super::{Model, Origin};
use crate::{Error, Result, Source, Value};

pub(crate) fn parse(source: &Arc<dyn Source>, limits: &Limits) -> Result<Model> {
    let mut parser = Parser::new(source, limits);
    let mut rest = 0..source.size();
    while let Some(field) = parser.next_field(&mut rest)? {
        parser.model_field(&field)?;
    }
    if parser.model.main_graph.is_none() {
        return Err(Error::truncated("it ends before its graph"));
    }
    Ok(parser.model)
}

impl Parser<'_> {
    fn model_field(&mut self, field: &Field) -> Result<()> {
        match field.number {
            model::IR_VERSION => {
                self.model.ir_version = field.varint()?;
                self.set("onnx.ir_version", (field.varint()? as i64).into());
            }
            model::PRODUCER_NAME => self.set_text("onnx.producer_name", field)?,
            model::PRODUCER_VERSION => self.set_text("onnx.producer_version", field)?,
            model::DOMAIN => self.set_text("onnx.domain", field)?,
            model::MODEL_VERSION => self.set("onnx.model_version", (field.varint()? as i64).into()),
            model::DOC_STRING => self.set_text("onnx.doc_string", field)?,
            // Protobuf would merge the two, which is what joining two files gives.
            model::GRAPH if self.model.main_graph.is_some() => {
                return Err(damaged(field.span.start, "a second graph begins"));
            }
            model::GRAPH => {
                let index = self.add_graph(None, "main")?;
                self.model.main_graph = Some(index);
                self.graph(field.bytes()?, index, 1)?;
            }
            model::OPSET_IMPORT => {
                let (domain, version) = self.pair(field)?;
                let domain = if domain.is_empty() { "ai.onnx" } else { &domain };
                let version = match version {
                    Some(version) => version.varint()? as i64,
                    None => 0,
                };
                self.set(&format!("onnx.opset.{domain}"), version.into());
            }
            model::METADATA_PROPS => match self.pair(field)? {
                (key, Some(value)) => {
                    let value = self.text(&value)?;
                    self.set(&key, value);
                }
                (key, None) => self.set(&key, "".into()),
            },
            model::TRAINING_INFO => self.training_info(field.bytes()?)?,
            model::FUNCTIONS => self.function(field.bytes()?)?,
            _ => {}
        }
        Ok(())
    }

    fn text(&mut self, field: &Field) -> Result<Value> {
        Ok(match String::from_utf8(self.load(field)?) {
            Ok(text) => Value::String(text),
            Err(error) => Value::Bytes(error.into_bytes()),
        })
    }

    /// Some writers give every field, so an empty one counts as absent.
    fn set_text(&mut self, key: &str, field: &Field) -> Result<()> {
        if !field.bytes()?.is_empty() {
            let value = self.text(field)?;
            self.set(key, value);
        }
        Ok(())
    }

    /// The last value wins, as in ONNX Runtime.
    fn set(&mut self, key: &str, value: Value) {
        if self.model.metadata.get(key).is_some_and(|old| *old != value) {
            self.model.replaced_keys.push(key.to_owned());
        }
        self.model.metadata.insert(key, value);
    }

    /// Reads the content of the graph `index`, which is `depth` graphs deep.
    pub(super) fn graph(&mut self, mut rest: Range<u64>, index: usize, depth: u64) -> Result<()> {
        self.limits.check(Limit::Depth, depth)?;
        while let Some(field) = self.next_field(&mut rest)? {
            let tensor = match field.number {
                graph::NODE => {
                    self.node(field.bytes()?, index, depth)?;
                    continue;
                }
                graph::INITIALIZER => self.tensor(field.bytes()?)?,
                graph::SPARSE_INITIALIZER => self.sparse_tensor(field.bytes()?)?,
                _ => continue,
            };
            self.add_tensor(index, Origin::Initializer, tensor)?;
        }
        Ok(())
    }

    fn training_info(&mut self, mut rest: Range<u64>) -> Result<()> {
        while let Some(field) = self.next_field(&mut rest)? {
            let label = match field.number {
                training::INITIALIZATION => "initialization",
                training::ALGORITHM => "algorithm",
                _ => continue,
            };
            let index = self.add_graph(None, label)?;
            self.graph(field.bytes()?, index, 1)?;
        }
        Ok(())
    }

    fn function(&mut self, mut rest: Range<u64>) -> Result<()> {
        let index = self.add_graph(None, "function")?;
        while let Some(field) = self.next_field(&mut rest)? {
            match field.number {
                function::NAME => self.model.graphs[index].label = self.string(&field)?,
                function::NODE => self.node(field.bytes()?, index, 1)?,
                function::DEFAULT_ATTRIBUTE => {
                    let attribute = self.attribute(field.bytes()?, index, 1)?;
                    self.add_attribute_tensors(index, Origin::Attribute, "default", attribute)?;
                }
                _ => {}
            }
        }
        Ok(())
    }
}
