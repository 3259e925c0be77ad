//! Both samplers against plain arithmetic in f64. They cannot simply be compared with each other:
//! a draw near the border of two tokens may rightly fall either way.

use anyhow::Result;
use rand::RngExt;
use rand::seq::IndexedRandom;

use super::Trial;
use crate::{Draw, Drawn};

/// How far rounding may move a share of the total probability, or a logprob.
const SLACK: f64 = 1e-4;

const ROWS: usize = 60;

pub fn check(trial: &mut Trial) -> Result<()> {
    for vocabulary in trial.cases([3, 1003], [128_256]) {
        let mut logits = trial.matrix(ROWS + 2, vocabulary, 12.0);
        let mut draws: Vec<_> = (0..ROWS).map(|_| invent_draw(trial)).collect();
        let mut rows = logits.values.chunks_mut(vocabulary).zip(&mut draws);
        for special in [f32::NAN, f32::INFINITY, f32::NEG_INFINITY] {
            rows.next().into_iter().for_each(|(row, _)| row[1] = special);
        }
        rows.next().into_iter().for_each(|(row, _)| row.fill(f32::NEG_INFINITY));
        rows.next().into_iter().for_each(|(row, _)| row.fill(-1.0));
        // About .45, .35 and .20: the second crosses a half, so it stays, and this draw takes it.
        rows.next().into_iter().for_each(|(row, draw)| {
            row.fill(f32::NEG_INFINITY);
            row[..3].copy_from_slice(&[0.8125, 0.5625, 0.0]);
            *draw = Draw {
                temperature: 1.0,
                top_k: u32::MAX,
                top_p: 0.5,
                min_p: 0.0,
                uniform: 0.99,
                alternatives: 3,
            };
        });

        for (version, backend) in
            [("tuned", trial.tuned.clone()), ("portable", trial.portable.clone())]
        {
            let drawn = backend
                .sampler(vocabulary)?
                .launch(&logits.on(&backend)?, draws.clone())?
                .read()?;
            let rows = logits.values.chunks(vocabulary).zip(&draws).zip(&drawn);
            let right = rows
                .filter(|((logits, draw), drawn)| is_right(logits, draw, drawn.as_ref()))
                .count();
            trial.record(format!("sampler {vocabulary}, {version}"), (ROWS - right) as f32, 0.0);
        }
    }
    Ok(())
}

fn invent_draw(trial: &mut Trial) -> Draw {
    let rng = &mut trial.rng;
    let mut one_of = |values: &[f32]| *values.choose(rng).expect("there is a choice");
    Draw {
        temperature: one_of(&[0.0, 1e-5, 0.7, 1.0, 1.0, 5.0]),
        top_k: one_of(&[1.0, 2.0, 40.0, 1e9, 1e9]) as u32,
        top_p: one_of(&[0.0, 0.0005, 0.5, 0.95, 1.0, 1.0]),
        min_p: one_of(&[0.0, 0.0, 0.0, 0.05, 1.0]),
        alternatives: one_of(&[0.0, 1.0, 20.0]) as u32,
        uniform: [0.0, 1.0 - f32::EPSILON / 2.0]
            .get(rng.random_range(0..12))
            .copied()
            .unwrap_or_else(|| rng.random()),
    }
}

fn is_right(logits: &[f32], draw: &Draw, drawn: Option<&Drawn>) -> bool {
    let highest = f64::from(logits.iter().copied().fold(f32::NEG_INFINITY, f32::max));
    let shifted: Vec<f64> = logits.iter().map(|&logit| f64::from(logit) - highest).collect();
    let log_total = shifted.iter().map(|logit| logit.exp()).sum::<f64>().ln();
    let Some(drawn) = drawn else { return log_total.is_nan() };
    if log_total.is_nan() || drawn.token as usize >= logits.len() {
        return false;
    }

    let mut order: Vec<usize> = (0..logits.len()).collect();
    order.sort_by(|&a, &b| (shifted[b] + 0.0).total_cmp(&(shifted[a] + 0.0)));
    let likeliest = order.iter().take(draw.alternatives as usize).map(|&id| id as u32);
    let is_logprob = |&(id, logprob): &(u32, f32)| {
        let want = shifted[id as usize] - log_total;
        f64::from(logprob) == want || (f64::from(logprob) - want).abs() < SLACK
    };
    let reported = drawn.alternatives.iter().map(|&(id, _)| id).eq(likeliest)
        && drawn.alternatives.iter().chain([&(drawn.token, drawn.logprob)]).all(is_logprob);

    let token = drawn.token as usize;
    if draw.temperature == 0.0 || draw.top_k == 1 || draw.top_p == 0.0 {
        return reported && token == order[0];
    }
    let sorted: Vec<f64> = order.iter().map(|&id| shifted[id]).collect();
    reported
        && [-SLACK, 0.0, SLACK]
            .iter()
            .any(|slack| could_draw(&shifted, floor(&sorted, draw, *slack), draw, token))
}

fn floor(sorted: &[f64], draw: &Draw, slack: f64) -> f64 {
    let top_k = sorted[(draw.top_k as usize).min(sorted.len()) - 1];
    let kept = || sorted.iter().copied().take_while(move |&logit| logit >= top_k);
    let mut left = (f64::from(draw.top_p) + slack) * kept().map(f64::exp).sum::<f64>();
    let crossing = kept().find(|logit| {
        left -= logit.exp();
        left <= 0.0
    });
    crossing.filter(|_| draw.top_p < 1.0).unwrap_or(top_k).max(f64::from(draw.min_p).ln())
}

fn could_draw(shifted: &[f64], floor: f64, draw: &Draw, token: usize) -> bool {
    let weight = |&logit: &f64| {
        if logit >= floor { (logit / f64::from(draw.temperature)).exp() } else { 0.0 }
    };
    let total: f64 = shifted.iter().map(weight).sum();
    let (before, own) =
        (shifted[..token].iter().map(weight).sum::<f64>() / total, weight(&shifted[token]) / total);
    own > 0.0 && (before - SLACK..before + own + SLACK).contains(&f64::from(draw.uniform))
}
