//! Writes the functions that call Hopper's `wgmma`, whose text names each register of its sums.

use crate::Float;

/// Where an instruction finds its first operand, and how it reads its second from a panel.
#[derive(Clone, Copy, PartialEq)]
pub enum Operands {
    Panels,
    Fp8Panels,
    Registers,
    /// The panel's rows are the dimension that is summed over.
    RegistersAndTransposed,
}

/// Defines `name(sums, a, b)`, which adds 64 rows by `columns` of products to `sums`.
pub fn function(name: &str, float: Float, operands: Operands, columns: usize) -> String {
    let count = columns / 2;
    let list = |each: &dyn Fn(usize) -> String| Vec::from_iter((0..count).map(each)).join(", ");
    let registers = list(&|at| format!("%{at}"));
    let sums = list(&|at| format!("\"+f\"(sums[{}][{}])", at / 4, at % 4));
    let (shape, flags) = match (operands, float) {
        (Operands::Fp8Panels, _) => ("k32.f32.e4m3.e4m3", ""),
        (_, Float::Bf16) => ("k16.f32.bf16.bf16", operands.transposes()),
        _ => ("k16.f32.f16.f16", operands.transposes()),
    };
    let [a, b, c, d] = [1, 2, 3, 4].map(|after| count + after);
    let (parameter, place, inputs) = match operands {
        Operands::Panels | Operands::Fp8Panels => {
            ("unsigned long long a", format!("%{a}"), r#""l"(a)"#)
        }
        _ => (
            "const unsigned (&a)[4]",
            format!("{{%{a}, %{b}, %{c}, %{d}}}"),
            r#""r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3])"#,
        ),
    };
    format!(
        "__device__ inline void {name}(float (&sums)[{}][4], {parameter}, unsigned long long b) {{\n\
         asm volatile(\"wgmma.mma_async.sync.aligned.m64n{columns}{shape} {{{registers}}}, \
         {place}, %{count}, 1, 1, 1{flags};\" : {sums} : \"l\"(b), {inputs});\n}}\n",
        columns / 8
    )
}

impl Operands {
    fn transposes(self) -> &'static str {
        match self {
            Self::Panels | Self::Fp8Panels => ", 0, 0",
            Self::Registers => ", 0",
            Self::RegistersAndTransposed => ", 1",
        }
    }
}
