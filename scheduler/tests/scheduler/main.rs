//! The scheduler, driven through its public interface as the engine drives it.

mod background;
mod cache_pitfalls;
mod device;
mod drafts;
mod encoders;
mod fairness;
mod images;
mod overlap;
mod pitfalls;
mod reuse;
mod script;
mod simulation;
mod traces;
mod workload;
