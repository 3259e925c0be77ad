//! The scheduler, driven through its public interface as the engine drives it.

mod device;
mod fairness;
mod overlap;
mod pitfalls;
mod script;
mod simulation;
mod traces;
