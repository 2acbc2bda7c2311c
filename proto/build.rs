//! Generates the messages and services, with no `protoc`.

use std::{env, error::Error, fs, path::PathBuf};

use prost::Message;

const PUBLIC: &str = "lamina/v1";
const INNER: &str = "lamina/inner/v1";

fn main() -> Result<(), Box<dyn Error>> {
    println!("cargo::rerun-if-changed=lamina");
    let out = PathBuf::from(env::var("OUT_DIR")?);
    let (public, inner) = (files_in(PUBLIC)?, files_in(INNER)?);

    // Reflection shows the public API alone.
    fs::write(out.join("descriptors.bin"), protox::compile(&public, ["."])?.encode_to_vec())?;

    let all = protox::compile(public.iter().chain(&inner), ["."])?;
    let mut methods = Vec::new();
    for file in &all.file {
        for service in &file.service {
            let name = format!("{}.{}", file.package(), service.name());
            methods.extend(service.method.iter().map(|method| (name.clone(), method.name())));
        }
    }
    fs::write(out.join("methods.rs"), format!("{methods:?}"))?;

    tonic_prost_build::configure()
        .build_transport(false)
        .bytes(".")
        .btree_map(".")
        .skip_debug([".lamina.v1.RegistryCredentials"])
        .compile_fds(all)?;
    Ok(())
}

fn files_in(folder: &str) -> std::io::Result<Vec<PathBuf>> {
    let mut files = fs::read_dir(folder)?
        .map(|entry| Ok(entry?.path()))
        .collect::<std::io::Result<Vec<_>>>()?;
    files.sort();
    Ok(files)
}
