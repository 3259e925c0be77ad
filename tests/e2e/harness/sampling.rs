//! Sampling options as a gRPC client would send them.

use slabserve_frontend::grpc::proto::{self, piece::Kind};
use slabserve_frontend::request::{Piece, SamplingOptions};

pub fn sampling(options: SamplingOptions) -> proto::Sampling {
    let piece = |piece| proto::Piece {
        kind: Some(match piece {
            Piece::Token(id) => Kind::TokenId(id),
            Piece::Text(text) => Kind::Text(text),
        }),
    };
    let biases = options.logit_bias.into_iter().flatten().flat_map(|group| group.0);
    let breakers = options.dry_sequence_breakers.map(|groups| proto::Pieces {
        values: groups.into_iter().flat_map(|group| group.0).map(piece).collect(),
    });
    macro_rules! with_numbers {
        ($($field:ident),*) => {
            proto::Sampling {
                logit_bias: biases
                    .map(|(token, bias)| proto::LogitBias { token: Some(piece(token)), bias })
                    .collect(),
                dry_sequence_breakers: breakers,
                $($field: options.$field.map(|number| number as _),)*
            }
        };
    }
    with_numbers! {
        repeat_penalty, repetition_penalty, repeat_last_n, frequency_penalty, presence_penalty,
        dry_multiplier, dry_base, dry_allowed_length, dry_penalty_last_n, top_n_sigma, top_k,
        typical_p, top_p, min_p, xtc_probability, xtc_threshold, temperature, mirostat,
        mirostat_tau, mirostat_eta, min_tokens, n, seed, n_probs
    }
}
