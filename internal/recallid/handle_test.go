package recallid

import "testing"

func FuzzParseLocation(f *testing.F) {
	f.Add("", uint16(0), uint16(0), uint8(0), byte('A'))
	f.Add(new(Generator).GenerateHandle(0), uint16(1023), uint16(300), uint8(21), byte('7'))
	f.Fuzz(func(t *testing.T, text string, bucket, slot uint16, typoIndex uint8, typoChar byte) {
		if location, ok := ParseLocation(text); ok && encodeTenBits(location.Bucket)+encodeTenBits(location.Page) != text[:4] {
			t.Errorf("ParseLocation(%q) = %+v, expected the location that the first 4 characters encode", text, location)
		}
		generator := Generator{Bucket: int(bucket) % BucketCount}
		copy(generator.Seed[:], text)
		handle := generator.GenerateHandle(int(slot))
		if location, ok := ParseLocation(handle); !ok || location.Bucket != generator.Bucket {
			t.Fatalf("ParseLocation(%q) for bucket %d = %+v, %t, expected that bucket and true", handle, generator.Bucket, location, ok)
		}
		mistypedHandle := []byte(handle)
		mistypedHandle[typoIndex%Length] = typoChar
		if _, ok := ParseLocation(string(mistypedHandle)); ok && string(mistypedHandle) != handle {
			t.Errorf("ParseLocation accepted %q, a mistyped copy of %q; expected a checksum mismatch", mistypedHandle, handle)
		}
	})
}
