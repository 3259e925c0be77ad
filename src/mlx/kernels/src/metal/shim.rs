//! Stands in for a Mac in tests: compiles a kernel's source as C++ with `shim.h`, and runs it on the
//! CPU. That shows what the source computes, but not that Apple's compiler accepts it.

use std::collections::BTreeMap;
use std::env::consts::ARCH;
use std::ffi::{CStr, c_char, c_uint};
use std::process::Command;
use std::sync::Mutex;
use std::{array, fs};

use anyhow::{Result, ensure};
use libloading::Library;
use mlx_rs::fast::TemplateArg;
use mlx_rs::{Array, Dtype};

use super::{Metal, Source};
use crate::cpu::node;

#[derive(Clone, Copy, Default)]
pub struct Shim {
    /// Breaks a kernel: text in its body, and what replaces it.
    pub damage: Option<[&'static str; 2]>,
}

/// `shim::Array`.
#[repr(C)]
struct Argument {
    data: *const u8,
    size: i64,
    shape: *const i32,
}

/// Returns the text of a fault, or null.
type Launch = unsafe extern "C" fn(*const Argument, c_uint, c_uint) -> *const c_char;

impl Shim {
    pub fn metal(self) -> Metal {
        Metal { shim: Some(self), ..Metal::default() }
    }

    pub(super) fn launch<const IN: usize, const OUT: usize>(
        self,
        source: &Source<IN, OUT>,
        constants: &[(String, TemplateArg)],
        [across, down]: [usize; 2],
        inputs: [&Array; IN],
        outputs: [(&[i32], Dtype); OUT],
    ) -> Result<[Array; OUT]> {
        let arrays = inputs.iter().map(|it| (it.shape(), it.dtype())).chain(outputs);
        let (shapes, types): (Vec<_>, Vec<_>) = arrays.map(|it| (it.0.to_vec(), it.1)).unzip();
        let launch = compiled(self.text(source, constants, &types))?;
        let inputs = inputs.iter().map(|it| it.contiguous()).collect::<Result<Vec<_>, _>>()?;
        node(array::from_fn::<_, IN, _>(|index| &inputs[index]), outputs, move |inputs, outputs| {
            let outputs = outputs.map(|output| {
                // These bytes are NaN in every float type.
                let bytes = output.write::<u8>();
                bytes.fill(0xff);
                bytes.as_mut_ptr().cast_const()
            });
            let addresses = inputs.map(|it| it.read::<u8>().as_ptr()).into_iter().chain(outputs);
            let arguments = Vec::from_iter(addresses.zip(&shapes).map(|(data, shape)| Argument {
                data,
                size: shape.iter().map(|&it| i64::from(it)).product(),
                shape: shape.as_ptr(),
            }));
            // SAFETY: each array comes with its size, against which the kernel checks every index.
            unsafe {
                let fault = launch(arguments.as_ptr(), across as c_uint, down as c_uint);
                assert!(fault.is_null(), "{:?}", CStr::from_ptr(fault));
            }
        })
    }

    /// Writes the signature around the body, as MLX would. `types` are the inputs' and the outputs'.
    fn text<const IN: usize, const OUT: usize>(
        self,
        source: &Source<IN, OUT>,
        constants: &[(String, TemplateArg)],
        types: &[Dtype],
    ) -> String {
        let constant = |(name, value): &(String, TemplateArg)| match *value {
            TemplateArg::Dtype(dtype) => (format!("typename {name}"), type_name(dtype).into()),
            TemplateArg::Int(value) => (format!("int {name}"), value.to_string()),
            TemplateArg::Bool(value) => (format!("bool {name}"), value.to_string()),
        };
        let (parameters, values): (Vec<_>, Vec<_>) = constants.iter().map(constant).unzip();
        let mut arrays = String::new();
        for (index, name) in source.inputs.iter().chain(&source.outputs).enumerate() {
            let (access, element) =
                (if index < IN { "const" } else { "" }, type_name(types[index]));
            arrays +=
                &format!("shim::Checked<{access} {element}> {name}{{shim_arrays[{index}]}};\n");
            if index < IN {
                arrays += &format!("const int* {name}_shape = shim_arrays[{index}].shape;\n");
            }
        }
        let body =
            self.damage.map_or(source.body.into(), |[old, new]| source.body.replace(old, new));
        assert!(body.is_ascii() && source.whole_header().is_ascii(), "MLX reads only ASCII");
        format!(
            r#"{shim}{header}
            template <{parameters}>
            shim::Lane kernel(const shim::Array* shim_arrays, shim::Position thread_position_in_grid) {{
            {arrays}
            #define return co_return
            {body}
            #undef return
              co_return;
            }}
            extern "C" __attribute__((visibility("default")))
            const char* launch(const shim::Array* arrays, uint across, uint down) {{
              return shim::run(kernel<{values}>, arrays, across, down);
            }}"#,
            shim = include_str!("shim.h"),
            header = source.whole_header(),
            parameters = parameters.join(", "),
            values = values.join(", "),
        )
    }
}

fn type_name(dtype: Dtype) -> &'static str {
    match dtype {
        Dtype::Float32 => "float",
        Dtype::Bfloat16 => "bfloat16_t",
        Dtype::Uint32 => "uint32_t",
        Dtype::Uint8 => "uint8_t",
        _ => panic!("the shim has no {dtype:?}"),
    }
}

/// Compiles each text once, and keeps it loaded.
fn compiled(text: String) -> Result<Launch> {
    static LOADED: Mutex<BTreeMap<String, (Library, Launch)>> = Mutex::new(BTreeMap::new());
    let mut loaded = LOADED.lock().unwrap();
    if let Some(&(_, launch)) = loaded.get(&text) {
        return Ok(launch);
    }
    let folder = tempfile::tempdir()?;
    let (source, object) = (folder.path().join("kernel.cpp"), folder.path().join("kernel.so"));
    fs::write(&source, &text)?;
    // Metal has no doubles.
    let flags = "-std=c++20 -O1 -shared -fPIC -fvisibility=hidden -fno-exceptions \
                 -Werror=double-promotion -o";
    let run =
        |name: &str| Command::new(name).args(flags.split(' ')).args([&object, &source]).output();
    // Under an emulator, only the first compiles for this processor.
    let output = run(&format!("{ARCH}-linux-gnu-g++")).or_else(|_| run("c++"))?;
    ensure!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    // SAFETY: the library is the text above, where `launch` has this signature.
    let (launch, library) = unsafe {
        let library = Library::new(&object)?;
        let launch = *library.get::<Launch>(b"launch")?;
        (launch, library)
    };
    loaded.insert(text, (library, launch));
    Ok(launch)
}
