// The same in C#. Build it into the library's folder, where it is found: mcs Caption.cs -out:../lib/Caption.exe
using System;
using System.Runtime.InteropServices;

static class Caption {
  const string Library = "lesioncap";
  const UnmanagedType Utf8 = UnmanagedType.LPUTF8Str;

  [DllImport(Library)] static extern int lesioncap_open([MarshalAs(Utf8)] string name, [MarshalAs(Utf8)] string device, int threads, out IntPtr model);
  [DllImport(Library)] static extern int lesioncap_caption_file(IntPtr model, [MarshalAs(Utf8)] string path, IntPtr options, out IntPtr result);
  [DllImport(Library)] static extern void lesioncap_result_free(IntPtr result);
  [DllImport(Library)] static extern int lesioncap_close(IntPtr model);
  // These return IntPtr, since the runtime would free a `string`, and the library owns the text.
  [DllImport(Library)] static extern IntPtr lesioncap_last_error();
  [DllImport(Library)] static extern IntPtr lesioncap_result_caption(IntPtr result);
  [DllImport(Library)] static extern IntPtr lesioncap_result_reason(IntPtr result);
  [DllImport(Library)] static extern IntPtr lesioncap_result_remarks(IntPtr result);

  static string Text(IntPtr text) => text == IntPtr.Zero ? null : Marshal.PtrToStringUTF8(text);

  static int Main(string[] args) {
    if (args.Length < 1 || args.Length > 2) {
      Console.Error.WriteLine("usage: Caption.exe FILE [MODEL]");
      return 2;
    }
    IntPtr model, result = IntPtr.Zero;
    int code = lesioncap_open(args.Length > 1 ? args[1] : null, "auto", 0, out model);
    if (code == 0) code = lesioncap_caption_file(model, args[0], IntPtr.Zero, out result);

    if (code != 0) Console.Error.WriteLine("caption: " + Text(lesioncap_last_error()));
    else Console.WriteLine(Text(lesioncap_result_caption(result)) ?? "unsuitable: " + Text(lesioncap_result_reason(result)));
    if (Text(lesioncap_result_remarks(result)) is string remarks) Console.Error.WriteLine(remarks);
    lesioncap_result_free(result);
    if (model != IntPtr.Zero) lesioncap_close(model);
    return code == 0 ? 0 : 1;
  }
}
