//! Telling an ONNX file from others. Protobuf has no magic number, so the first fields must fit the schema.

use std::sync::Arc;

use crate::proto::field::{graph, model};
use crate::proto::wire::{Payload, Reader};
use crate::{ErrorKind, Result, Source};

/// Writers put only a few fields before the graph.
const MOST_FIELDS: usize = 64;
/// Far above the newest, since about one is added in a year.
const HIGHEST_IR_VERSION: u64 = 127;

/// Whether `source` begins as an ONNX model does: with its version, its producer and then a graph.
/// It may still be truncated or damaged.
pub fn sniff(source: &Arc<dyn Source>) -> Result<bool> {
    match reaches_a_graph(&mut Reader::new(source.clone(), 0)) {
        Err(error) if matches!(error.kind(), ErrorKind::Malformed | ErrorKind::Truncated) => {
            Ok(false)
        }
        answer => answer,
    }
}

fn reaches_a_graph(reader: &mut Reader) -> Result<bool> {
    use model::*;

    // With no end, a graph that was cut short still counts, and `read` can say what is wrong.
    let mut rest = 0..u64::MAX;
    let mut has_version = false;
    for _ in 0..MOST_FIELDS {
        let Some(field) = reader.next_field(&mut rest)? else { break };
        match (field.number, field.payload) {
            (IR_VERSION, Payload::Varint(1..=HIGHEST_IR_VERSION)) => has_version = true,
            (MODEL_VERSION, Payload::Varint(_)) => {}
            (PRODUCER_NAME | PRODUCER_VERSION | DOMAIN | DOC_STRING, Payload::Bytes(_)) => {}
            (OPSET_IMPORT | METADATA_PROPS, Payload::Bytes(_)) => {}
            (GRAPH, Payload::Bytes(mut inside)) if has_version => {
                let Some(first) = reader.next_field(&mut inside)? else { break };
                return Ok(graph::ALL.contains(&first.number) && first.bytes().is_ok());
            }
            _ => break,
        }
    }
    Ok(false)
}
