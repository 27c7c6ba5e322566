//! Llama 3's scaling of rotary frequencies, which a config gives as four settings and a GGUF as a factor
//! for each frequency. The scheme is Meta's, from the Llama 3.1 release.

use std::f64::consts::TAU;

use tensorferry_remap::{Built, Call};

use tensorferry_store::{Error, Limit, Result, Value};

struct Settings {
    factor: f64,
    low: f64,
    high: f64,
    context: f64,
}

impl Settings {
    /// A frequency that turns often within the original context is kept, one that turns seldom is divided
    /// by the whole factor, and those between are blended.
    fn divisors(&self, theta: f64, count: usize) -> impl Iterator<Item = f64> {
        (0..count).map(move |index| {
            let turns = self.context / (TAU * theta.powf(index as f64 / count as f64));
            let kept = if turns > self.high {
                1.0
            } else {
                ((turns - self.low) / (self.high - self.low)).max(0.0)
            };
            1.0 / (kept + (1.0 - kept) / self.factor)
        })
    }
}

fn number(call: &Call<'_>, key: &str) -> Result<f64> {
    let positive = call.args.get(key).and_then(Value::as_f64).filter(|number| *number > 0.0);
    positive
        .ok_or_else(|| Error::invalid(format!("Llama 3's rope scaling needs a positive `{key}`")))
}

pub(super) fn factors(call: &Call<'_>) -> Result<Built> {
    let settings = Settings {
        factor: number(call, "factor")?,
        low: number(call, "low_freq_factor")?,
        high: number(call, "high_freq_factor")?,
        context: number(call, "original_context")?,
    };
    let count = number(call, "dims")? as usize / 2;
    call.limits.check(Limit::Expression, count as u64)?;
    let mut built = Built::default();
    built
        .values
        .insert("factors", settings.divisors(number(call, "theta")?, count).collect::<Vec<f64>>());
    Ok(built)
}

/// Finds settings that give the factors. Only their ratios matter, so `low_freq_factor` is taken as 1.
pub(super) fn settings(call: &Call<'_>) -> Result<Built> {
    let given = call
        .args
        .get("factors")
        .and_then(Value::as_array)
        .into_iter()
        .flat_map(|factors| factors.iter());
    let given: Vec<f64> = given.filter_map(|factor| factor.as_f64()).collect();
    let (theta, factor) = (number(call, "theta")?, given.iter().copied().fold(1.0, f64::max));
    let contexts = [8192.0].into_iter().chain((3..24).map(|power| f64::from(1 << power)));
    let mut candidates = contexts.flat_map(|context| {
        [4.0, 1.0, 2.0, 8.0, 16.0, 32.0].map(|high| Settings { factor, low: 1.0, high, context })
    });
    let fits = |settings: &Settings| {
        settings.divisors(theta, given.len()).zip(&given).all(|(a, b)| (a / b - 1.0).abs() < 1e-4)
    };
    let found = candidates.find(fits).ok_or_else(|| {
        Error::unsupported("the file's rope factors are not those of any usual Llama 3 scaling")
            .with_help("give the model's config with `options.with = config=FILE`")
    })?;
    let mut built = Built::default();
    built.values.insert("rope_type", "llama3");
    built.values.extend([
        ("factor", found.factor),
        ("low_freq_factor", found.low),
        ("high_freq_factor", found.high),
    ]);
    built.values.insert("original_max_position_embeddings", found.context as u64);
    Ok(built)
}
