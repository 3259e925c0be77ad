use anyhow::Result;
use mlx_rs::Array;
use slabserve_kernels::Norm;

/// The residual stream. An addition waits for the norm that follows it, so one kernel does both.
pub struct Residual {
    sum: Array,
    pending: Option<Array>,
}

impl Residual {
    pub fn new(embedded: Array) -> Self {
        Self { sum: embedded, pending: None }
    }

    /// `x += branch(norm(x))`.
    pub fn add(
        &mut self,
        norm: &dyn Norm,
        branch: impl FnOnce(&Array) -> Result<Array>,
    ) -> Result<()> {
        self.pending = Some(branch(&self.normed(norm)?)?);
        Ok(())
    }

    pub fn normed(&mut self, norm: &dyn Norm) -> Result<Array> {
        let Some(delta) = self.pending.take() else { return norm.apply(&self.sum) };
        let [sum, normed] = norm.add_and_apply(&self.sum, &delta)?;
        self.sum = sum;
        Ok(normed)
    }
}
