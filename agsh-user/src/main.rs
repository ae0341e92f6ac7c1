fn main() -> std::process::ExitCode {
    agsh::main()
}
