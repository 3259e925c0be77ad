use anyhow::Result;
use mlx_rs::{Array, ops};

use super::Gate;

pub struct SwiGlu;

impl Gate for SwiGlu {
    fn apply(&self, gate_and_up: &Array) -> Result<Array> {
        let halves = gate_and_up.split_equal(2, 1)?;
        let (gate, up) = (&halves[0], &halves[1]);
        Ok(ops::sigmoid(gate)?.multiply(gate)?.multiply(up)?)
    }
}
