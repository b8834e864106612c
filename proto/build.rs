fn main() -> Result<(), Box<dyn std::error::Error>> {
    println!("cargo::rerun-if-changed=pagewake.proto");
    prost_build::compile_fds(protox::compile(["pagewake.proto"], ["."])?)?;
    Ok(())
}
