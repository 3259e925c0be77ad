//! llama-server's `samplers`, which picks the samplers and their order. The order is fixed, so a
//! list may leave some out but not rearrange them.

use schemars::JsonSchema;
use serde::Deserialize;

use super::TextOrList;
use crate::request::{Failure, SamplingOptions};

pub struct Sampler {
    /// The sampler's names, with the usual one first.
    pub names: &'static [&'static str],
    letter: char,
    turn_off: fn(&mut SamplingOptions),
}

pub const SAMPLER_ORDER: [Sampler; 9] = [
    Sampler { names: &["penalties"], letter: 'e', turn_off: |it| it.repeat_last_n = Some(0) },
    Sampler { names: &["dry"], letter: 'd', turn_off: |it| it.dry_multiplier = Some(0.0) },
    Sampler { names: &["top_n_sigma"], letter: 's', turn_off: |it| it.top_n_sigma = Some(0.0) },
    Sampler { names: &["top_k"], letter: 'k', turn_off: |it| it.top_k = Some(0) },
    Sampler {
        names: &["typ_p", "typ", "typical", "typical_p"],
        letter: 'y',
        turn_off: |it| it.typical_p = Some(1.0),
    },
    Sampler { names: &["top_p", "nucleus"], letter: 'p', turn_off: |it| it.top_p = Some(1.0) },
    Sampler { names: &["min_p"], letter: 'm', turn_off: |it| it.min_p = Some(0.0) },
    Sampler { names: &["xtc"], letter: 'x', turn_off: |it| it.xtc_probability = Some(0.0) },
    Sampler {
        names: &["temperature", "temp"],
        letter: 't',
        turn_off: |it| it.temperature = Some(1.0),
    },
];

/// Clients still list tail-free sampling, which llama.cpp has retired. Adaptive-p does nothing
/// without `adaptive_target`.
const IDLE_NAMES: [&str; 3] = ["tfs_z", "tfs", "adaptive_p"];
const IDLE_LETTERS: [char; 2] = ['f', 'a'];

#[derive(Deserialize, JsonSchema)]
pub struct SamplerFields {
    /// The samplers to use, as names or a string of letters, in llama-server's default order
    samplers: Option<TextOrList<Vec<String>>>,
    /// Adaptive-p is not supported, so this must be negative
    adaptive_target: Option<f32>,
}

impl SamplerFields {
    pub fn apply(self, options: &mut SamplingOptions) -> Result<(), Failure> {
        if self.adaptive_target.is_some_and(|target| target >= 0.0) {
            let problem = "not supported: leave it out or set it to -1";
            return Err(Failure::invalid("adaptive_target", problem));
        }
        let Some(listed) = self.samplers.map(places).transpose()? else { return Ok(()) };
        if !listed.is_sorted_by(|earlier, later| earlier < later) {
            let order = SAMPLER_ORDER.map(|sampler| sampler.names[0]).join(", ");
            return Err(Failure::invalid("samplers", format!("must keep the order {order}")));
        }
        for (place, sampler) in SAMPLER_ORDER.iter().enumerate() {
            if !listed.contains(&place) {
                (sampler.turn_off)(options);
            }
        }
        Ok(())
    }
}

/// A sampler that is not listed is off, so a mistyped name must not be skipped.
fn places(samplers: TextOrList<Vec<String>>) -> Result<Vec<usize>, Failure> {
    let of_letter = |letter: char| {
        let known = String::from_iter(SAMPLER_ORDER.map(|sampler| sampler.letter));
        known.find(letter).ok_or_else(|| unknown(&letter.to_string(), &known))
    };
    let of_name = |name: String| {
        let place = SAMPLER_ORDER.iter().position(|it| it.names.contains(&name.as_str()));
        place.ok_or_else(|| unknown(&name, &SAMPLER_ORDER.map(|it| it.names[0]).join(", ")))
    };
    match samplers {
        TextOrList::Text(letters) => {
            letters.chars().filter(|it| !IDLE_LETTERS.contains(it)).map(of_letter).collect()
        }
        TextOrList::List(names) => {
            let names = names.iter().map(|name| name.replace('-', "_"));
            names.filter(|it| !IDLE_NAMES.contains(&it.as_str())).map(of_name).collect()
        }
    }
}

fn unknown(name: &str, known: &str) -> Failure {
    Failure::invalid("samplers", format!("{name:?} is not one of {known}"))
}
