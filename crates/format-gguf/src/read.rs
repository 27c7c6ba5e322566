//! One file: its version, its metadata, and where each tensor lies.

use std::sync::Arc;

use byteorder::{BigEndian, ByteOrder, LittleEndian};
use tensorferry_store::{
    Checkpoint, DType, Error, Metadata, Notice, Result, Source, Tensor, TensorMap, text,
};

use crate::decode::{Budget, Decoder};
use crate::{quant, spec};

/// The magic and the version.
const PREAMBLE: usize = 8;

/// A tensor as the header describes it.
struct Info {
    name: String,
    shape: Vec<usize>,
    dtype: DType,
    /// From the start of the data section.
    offset: u64,
}

struct Header {
    metadata: Metadata,
    infos: Vec<Info>,
    end: u64,
}

pub(crate) fn file(source: &Arc<dyn Source>, budget: &mut Budget) -> Result<Checkpoint> {
    let (version, big_endian) = version(&**source)?;
    let header =
        if big_endian { header::<BigEndian> } else { header::<LittleEndian> }(source, budget)?;
    let alignment = alignment(&header.metadata)?;
    let start = header.end.next_multiple_of(alignment);

    let mut tensors = TensorMap::new();
    let mut spans = Vec::with_capacity(header.infos.len());
    for info in &header.infos {
        let tensor =
            locate(source, start, alignment, info).map_err(|error| error.in_tensor(&info.name))?;
        spans.push((info.offset, tensor.byte_len(), info.name.as_str()));
        tensors.insert(
            &info.name,
            if big_endian { quant::from_big_endian(&tensor)? } else { tensor },
        )?;
    }
    let unclaimed =
        source.size().saturating_sub(start).saturating_sub(claimed_bytes(spans, alignment)?);
    *tensors.metadata_mut() = header.metadata;

    let variant = format!("version {version}{}", if big_endian { ", big-endian" } else { "" });
    let mut checkpoint = Checkpoint::new("gguf", variant, tensors);
    if unclaimed > 0 {
        let (size, file) = (text::size(unclaimed), source.name());
        let message = format!(
            "{size} of {file} belong to no tensor, so its download was resumed in the wrong place, \
             or it is a fork's, whose types have larger blocks"
        );
        checkpoint.notices.push(Notice::inexact(message).with_code("unclaimed-bytes"));
    }
    Ok(checkpoint)
}

/// The version, and whether the file is big-endian, which nothing else in it shows.
fn version(source: &dyn Source) -> Result<(u32, bool)> {
    let mut preamble = [0; PREAMBLE];
    let present = &mut preamble[..source.size().min(PREAMBLE as u64) as usize];
    source.read_at(0, present)?;
    if !present.iter().zip(&spec::MAGIC).all(|(found, magic)| found == magic) {
        return Err(Error::malformed("it is not a GGUF file: it does not begin with `GGUF`"));
    }
    source.check_range(0, PREAMBLE as u64)?;
    let (little, big) =
        (LittleEndian::read_u32(&preamble[4..]), BigEndian::read_u32(&preamble[4..]));
    match little.min(big) {
        version @ 2..=spec::VERSION => Ok((version, big < little)),
        1 => Err(Error::unsupported("GGUF version 1 is obsolete; versions 2 and 3 can be read")
            .with_help("fetch a newer file, or convert the model again from its original weights")),
        version => Err(Error::unsupported(format!(
            "GGUF version {version} is unknown; 2 and 3 can be read"
        ))),
    }
}

fn header<Order: ByteOrder>(source: &Arc<dyn Source>, budget: &mut Budget) -> Result<Header> {
    let mut decoder = Decoder::<Order>::new(source.clone(), PREAMBLE as u64, budget);
    let (tensors, keys) = (decoder.tensor_count()?, decoder.u64()?);
    let metadata = decoder.metadata(keys)?;
    let infos = decoder.repeat(tensors, 24, |decoder| {
        let name = decoder.name()?;
        let (shape, dtype) = shape_and_dtype(decoder).map_err(|error| error.in_tensor(&name))?;
        Ok(Info { name, shape, dtype, offset: decoder.u64()? })
    })?;
    Ok(Header { metadata, infos, end: decoder.position() })
}

fn shape_and_dtype<Order: ByteOrder>(decoder: &mut Decoder<Order>) -> Result<(Vec<usize>, DType)> {
    let rank = decoder.u32()?;
    let mut shape = decoder.repeat(rank.into(), 8, |decoder| {
        usize::try_from(decoder.u64()?)
            .map_err(|_| Error::unsupported("it is too large to address"))
    })?;
    shape.reverse();
    let number = decoder.u32()?;
    let dtype = quant::from_ggml_type(number).ok_or_else(|| {
        Error::unsupported(format!(
            "ggml type {number} is unknown: it is withdrawn, newer, or a fork's own"
        ))
        .with_help("use another quantisation of this model")
    })?;
    Ok((shape, dtype))
}

fn alignment(metadata: &Metadata) -> Result<u64> {
    let Some(value) = metadata.get(spec::ALIGNMENT) else {
        return Ok(spec::DEFAULT_ALIGNMENT.into());
    };
    let alignment = value.as_integer::<u32>().filter(|&alignment| alignment > 0);
    alignment.map(u64::from).ok_or_else(|| {
        let (key, kind) = (spec::ALIGNMENT, value.type_name());
        Error::malformed(format!("`{key}` must be a positive u32, but is the {kind} {value}"))
    })
}

fn locate(source: &Arc<dyn Source>, start: u64, alignment: u64, info: &Info) -> Result<Tensor> {
    let Info { ref shape, dtype, offset, .. } = *info;
    if !offset.is_multiple_of(alignment) {
        return Err(Error::malformed(format!(
            "its offset {offset} is not aligned to {alignment} bytes"
        )));
    }
    Tensor::from_source(source.clone(), start.saturating_add(offset), dtype, shape)
}

/// The bytes that the tensors and their padding take. Fails if two tensors overlap.
fn claimed_bytes(mut spans: Vec<(u64, u64, &str)>, alignment: u64) -> Result<u64> {
    spans.retain(|&(_, len, _)| len > 0);
    spans.sort_unstable();
    for (&(offset, len, first), &(next, _, second)) in spans.iter().zip(spans.iter().skip(1)) {
        if offset + len > next {
            return Err(
                Error::malformed(format!("its data overlaps that of `{first}`")).in_tensor(second)
            );
        }
    }
    Ok(spans.iter().map(|(_, len, _)| len.next_multiple_of(alignment)).sum())
}
