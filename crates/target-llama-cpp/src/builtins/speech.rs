//! What a speech model's file holds besides its weights: mel filters, and tokens as plain bytes.

use tensorferry_remap::{Built, Call};

use tensorferry_store::{Array, Error, Limit, Result, Value};

/// Slaney's mel scale, from his Auditory Toolbox, is linear up to here and logarithmic above.
const KNEE_HZ: f64 = 1000.0;
const HZ_PER_MEL: f64 = 200.0 / 3.0;
const KNEE_MEL: f64 = KNEE_HZ / HZ_PER_MEL;

/// Above the knee, 27 mels are a factor of 6.4.
fn log_step() -> f64 {
    6.4f64.ln() / 27.0
}

fn to_mel(hz: f64) -> f64 {
    if hz < KNEE_HZ { hz / HZ_PER_MEL } else { KNEE_MEL + (hz / KNEE_HZ).ln() / log_step() }
}

fn to_hz(mel: f64) -> f64 {
    if mel < KNEE_MEL { mel * HZ_PER_MEL } else { KNEE_HZ * (log_step() * (mel - KNEE_MEL)).exp() }
}

/// Triangles of equal area, evenly spaced in mels up to half the sampling rate: a row for each,
/// and a column for each frequency of the Fourier transform.
pub(super) fn mel_filters(call: &Call<'_>) -> Result<Built> {
    let size = |key| match call.args.get(key).and_then(Value::as_integer::<u32>) {
        Some(size @ 1..) => Ok(size),
        _ => Err(Error::invalid(format!("mel filters need a positive whole `{key}`"))),
    };
    let (bins, window, rate) = (size("bins")?, size("window")?, f64::from(size("rate")?));
    let columns = window / 2 + 1;
    call.limits.check(Limit::Expression, u64::from(bins) * u64::from(columns))?;

    let spacing = to_mel(rate / 2.0) / (f64::from(bins) + 1.0);
    let mut filters = Vec::new();
    for bin in 0..bins {
        let edge = |at: f64| to_hz((f64::from(bin) + at) * spacing).min(rate / 2.0);
        let (start, peak, end) = (edge(0.0), edge(1.0), edge(2.0));
        for column in 0..columns {
            let hz = f64::from(column) * rate / f64::from(window);
            // Whisper learnt with librosa's filters. To have their bits, the first is a negative
            // zero, and each is rounded before it is scaled.
            let height = f64::min(-(start - hz) / (peak - start), (end - hz) / (end - peak));
            let height = if height < 0.0 { 0.0 } else { height as f32 };
            filters.push(f64::from(height) * (2.0 / (end - start)));
        }
    }
    let mut built = Built::default();
    built.values.insert("filters", filters);
    Ok(built)
}

/// The tokens of the input, if it is a file, or else of the first of `files` that its folder has.
/// With none, the size is 0, so that the recipe can say where to get one.
pub(super) fn byte_tokens(call: &Call<'_>) -> Result<Built> {
    let mut file = call.input.file.clone();
    let names = call.args.get("files").and_then(Value::as_array);
    for name in names.into_iter().flat_map(Array::iter) {
        if let (None, Some(folder)) = (&file, &call.input.folder) {
            file = folder.open(&name.to_string())?;
        }
    }
    let tokens = match file {
        Some(file) => tensorferry_vocab::read_token_bytes(&*file, call.limits)?,
        None => Vec::new(),
    };
    let last = String::from_utf8_lossy(tokens.last().map_or(&[], Vec::as_slice));
    let mut built = Built::default();
    built.values.insert("size", tokens.len() as u64);
    built.values.insert("last", &*last);
    built.metadata.insert("tokenizer.ggml.tokens", Array::from_byte_strings(tokens));
    Ok(built)
}
