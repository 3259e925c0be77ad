mod decoding;
mod loading;
mod stops;
mod templates;
