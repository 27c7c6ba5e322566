//! GPT-2's alphabet, in which a byte-level BPE spells its tokens.
//!
//! Each of the 256 bytes has a printable character. The 188 that are printable in Latin-1 stand
//! for themselves, and the others get the characters from U+0100 on, so a space is `Ġ`.

const FIRST_STAND_IN: u32 = 0x100;

const fn is_printable(byte: u8) -> bool {
    matches!(byte, b'!'..=b'~' | 0xa1..=0xac | 0xae..=0xff)
}

/// Each byte's character.
const CHARACTERS: [char; 256] = {
    let mut characters = ['\0'; 256];
    let (mut byte, mut stand_in) = (0, FIRST_STAND_IN);
    while byte < 256 {
        if is_printable(byte as u8) {
            characters[byte] = byte as u8 as char;
        } else {
            characters[byte] = char::from_u32(stand_in).unwrap();
            stand_in += 1;
        }
        byte += 1;
    }
    characters
};

/// The characters in the order of GPT-2's first 256 ids.
pub(crate) fn characters() -> [char; 256] {
    let mut characters = CHARACTERS;
    characters.sort_unstable();
    characters
}

/// `bytes` in the alphabet.
pub(crate) fn spell(bytes: &[u8]) -> String {
    bytes.iter().map(|&byte| CHARACTERS[usize::from(byte)]).collect()
}

/// The bytes that `spelling` stands for, if it is in the alphabet.
pub(crate) fn bytes(spelling: &str) -> Option<Vec<u8>> {
    let mut bytes = Vec::with_capacity(spelling.len());
    for character in spelling.chars() {
        bytes.push(CHARACTERS.iter().position(|&known| known == character)? as u8);
    }
    Some(bytes)
}

/// The text that `spelling` stands for, if it is in the alphabet and is whole characters.
pub(crate) fn read(spelling: &str) -> Option<String> {
    String::from_utf8(bytes(spelling)?).ok()
}
