fn main() {
    slabserve::cli::run()
}
